"""Candidates, who owns which line, and the path searched."""
