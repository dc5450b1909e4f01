"""An experiment for each claim made for Adam, and each weakness held against it."""
