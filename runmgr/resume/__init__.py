"""Carrying on from a checkpoint: choosing it, replaying up to it, loading it, and the checks."""
