"""Metrics, figures, pages and printed tables."""
