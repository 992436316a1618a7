"""Checks of an installation, its data and a checkpoint. Each failure comes with a remedy."""
