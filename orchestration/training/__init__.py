"""The one training loop and its state. Plain PyTorch: no Ray, no MLflow."""
