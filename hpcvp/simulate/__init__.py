"""Simulated doublets, complexes and whole sightlines."""
