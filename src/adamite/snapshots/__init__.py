"""Checks, on each step, that the arrays are still where the engines' tables say they are."""
