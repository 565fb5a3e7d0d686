"""Several processes on one run: how they agree, and what only rank 0 does."""
