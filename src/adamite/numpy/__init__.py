"""The NumPy front end. Its classes are exported from `adamite` itself."""
