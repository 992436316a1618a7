"""Generated houses as a small RxR: graphs, two-level routes, three languages, view features."""
