"""Evaluation runs, protocols and metrics."""
