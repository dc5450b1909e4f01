"""`minimize`, for fitting parameters with no framework. It is exported from `adamite` itself."""
