"""A reversible-jump sampler of whole absorbers."""
