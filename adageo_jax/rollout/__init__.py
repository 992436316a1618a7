"""Runs episodes in simulators, in batches, for evaluation, collection and DAgger."""
