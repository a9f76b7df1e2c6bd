"""Real spectra: lists of them, one reader a format, the continuum and the noise."""
