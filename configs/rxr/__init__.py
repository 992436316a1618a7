"""Configs of `adageo rxr train`. Tables are those of the RxR paper."""
