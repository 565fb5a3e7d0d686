"""A second copy of a run, in an object store or a folder, from which an empty disk carries on."""
