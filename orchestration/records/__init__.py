"""The experiment folder, which is the truth, and its mirror in MLflow."""
