"""Validation, metrics and predictions."""
