"""Weights and checkpoints of other tools: import, export, average and warm start."""
