"""Starts or joins Ray, and keeps a pool of warm TorchTrainer worker groups."""
