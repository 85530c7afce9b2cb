"""Knows nothing of orchestration."""

import sys

import mlflow

mlflow.set_experiment("mine")
with mlflow.start_run():
    mlflow.log_param("layers", 3)
    mlflow.set_tag("team", "vision")
    mlflow.log_text("hello", "notes/first.txt")
    for epoch in (1, 2):
        print(f"val_loss={float(sys.argv[1]) / epoch:.1f}")
        mlflow.log_metric("train_loss", epoch, step=epoch)
        mlflow.log_metric("val_loss", float(sys.argv[1]) / epoch, step=epoch)
