"""The experiment file: YAML in, one frozen and typed Experiment out."""
