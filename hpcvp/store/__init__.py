"""Doublet sets, models, catalogues and exports, and how each is written safely."""
