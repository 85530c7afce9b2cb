"""Optimizers and learning-rate schedules, from settings."""
