"""Several trials of one shape, trained as one vectorised model."""
