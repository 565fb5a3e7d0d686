"""One attempt at a run: its loops, data order, saves, stop requests, ranks and logs."""
