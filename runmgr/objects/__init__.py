"""Any Python object: its parts, the baseline, what changed, encoding and putting back."""
