"""The entry point of child commands: runs `adageo`, and exits when the parent process does."""

import sys

from adageo_jax.cli.main import main
from adageo_jax.sim.habitat_worker import exit_with_parent

exit_with_parent()
sys.exit(main())
