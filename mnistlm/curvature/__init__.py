"""Derivatives of a trained model's loss: gradients, curvature matrices, diagonals and spectra."""
