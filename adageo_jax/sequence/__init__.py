"""Encodes frames, text and actions as the decoder's token sequence."""
