"""Plain JAX implementations, which run everywhere and define what the kernels compute."""
