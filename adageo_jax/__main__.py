"""`python -m adageo_jax` is `adageo`."""

import sys

from adageo_jax.cli.main import main

sys.exit(main())
