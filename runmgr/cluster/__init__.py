"""Running on Slurm. Nothing here imports torch."""
