"""Infrastructure shared by all packages, with no JAX imports."""
