"""Ranks: the communicator, sharing out work, failing together, and progress. Only here is mpi4py imported."""
