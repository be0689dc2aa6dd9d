"""A durable queue of jobs."""


class Queue:
    """Jobs that survive the process."""
