"""Making trajectory datasets: rendering the expert, or importing recorded frames."""
