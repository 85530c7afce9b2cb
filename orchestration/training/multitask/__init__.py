"""One shared module with a head for each task."""
