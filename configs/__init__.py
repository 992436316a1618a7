"""Shipped ml-collections configs, chosen by name with `--config`."""
