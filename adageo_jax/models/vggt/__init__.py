"""Streaming VGGT: DINOv2, the aggregator, and the dense and camera heads."""
