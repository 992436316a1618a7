"""Serves a policy to robots over HTTP."""
