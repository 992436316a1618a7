"""Generated houses, with routes and instructions."""
