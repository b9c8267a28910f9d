"""The HTTP side of `run`."""
