"""Runs code that has a training loop of its own: a function, or a command."""
