"""Runs a `Trainable` on our own loop."""
