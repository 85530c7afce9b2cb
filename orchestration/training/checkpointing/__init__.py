"""The checkpoint file, and where a run starts from."""
