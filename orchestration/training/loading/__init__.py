"""Calls a trainable's `data()`, and keeps the result for later trials."""
