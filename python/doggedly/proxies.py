"""A pool of proxies."""
