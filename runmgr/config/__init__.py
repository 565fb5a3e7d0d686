"""YAML, overrides, settings and finding experiments. No torch."""
