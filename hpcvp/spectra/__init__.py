"""Real spectra: readers, continuum, noise calibration, blind search, and cutting out absorbers."""
