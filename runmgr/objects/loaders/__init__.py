"""The place of an iterator over a DataLoader: noting it, and coming back to it."""
