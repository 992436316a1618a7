"""From datasets to microbatches, for the window and stream layouts."""
