"""One absorber and one sightline, from pixels to records, and the user's own models."""
