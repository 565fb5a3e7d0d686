"""Any Python object: its parts, the baseline, what changed, encoding and putting back."""

from runmgr.objects.loaders import held  # noqa: F401  It gives a loader's iterator its shape.
