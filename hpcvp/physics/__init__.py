"""Atomic data, the Voigt kernel, the instrument, the forward model, detection and rebinning."""
