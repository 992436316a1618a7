"""Training: from trajectories to checkpoints."""
