"""Readers and writers of episodes, frames and trajectory datasets."""
