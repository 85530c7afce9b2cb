"""Shipped experiment files, and the example code that they name."""
