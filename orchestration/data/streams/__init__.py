"""Data that is read in blocks as training goes, so that its size does not matter."""
