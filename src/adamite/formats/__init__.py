"""How numbers are stored and rounded. Formats know nothing of the rules."""
