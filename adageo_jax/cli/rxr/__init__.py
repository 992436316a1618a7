"""`adageo rxr`: one module per subcommand."""

COMMANDS = {
    "stats": "count and plot the instructions and routes of annotation files",
    "score": "score a file of predictions, or of followers' paths",
    "baseline": "run a baseline agent that ignores the instruction",
    "sample": "sample routes with the two-level sampler",
    "houses": "generate houses with graphs, views and routes in three languages",
    "ground": "compute the text and view masks at each viewpoint of a pose trace",
    "train": "train the paper's agent",
    "predict": "follow instructions with a trained agent",
}
