"""Slurm. No torch."""
