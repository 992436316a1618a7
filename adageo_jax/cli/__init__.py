"""The `adageo` command."""
