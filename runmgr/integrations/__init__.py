"""One module for each framework and tracker. Each is imported only on request."""
