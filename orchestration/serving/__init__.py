"""Using a trained model: evaluate, predict and export. These run the source that the folder has saved."""
