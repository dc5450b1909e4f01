"""Loops, threads, reductions and memory. Engines run programs, and name no rule or format."""
