"""What the NumPy and PyTorch front ends share: options, state, checks and the step itself."""
