"""One process's turn at a run: the loops, the boundary between steps, saves and signals."""
