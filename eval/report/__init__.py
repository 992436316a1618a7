"""Builds a self-contained HTML report of evaluation runs."""
