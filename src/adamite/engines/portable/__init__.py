"""The portable engine: runs traced programs with a host's own array operations."""
