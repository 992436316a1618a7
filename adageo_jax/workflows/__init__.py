"""Commands that run other commands as their stages."""
