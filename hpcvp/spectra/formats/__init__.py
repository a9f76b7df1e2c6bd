"""One small reader a format. Each gives ``Raw`` spectra: what the file says, with nothing converted."""
