"""Training in stages, each with its own data, batch size and rate."""
