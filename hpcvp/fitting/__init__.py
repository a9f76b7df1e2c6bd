"""Least squares, the posterior, information criteria and decomposition. Nothing here knows of files."""
