"""Array operations: the only hardware-specific code."""
