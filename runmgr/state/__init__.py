"""Between live objects and the tensors in a checkpoint."""
