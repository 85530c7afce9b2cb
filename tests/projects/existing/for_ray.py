"""Functions as they are written for Ray Tune and Ray Train."""

import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from ray import tune


def for_tune(config):
    done = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = int(Path(folder, "epoch").read_text())
    for epoch in range(done + 1, config["epochs"] + 1):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            metrics = {"loss": config["x"] / epoch, "number": int(tune.get_context().get_trial_id())}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def for_train(config):
    context = ray.train.get_context()
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    rows = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(rows, 16 // context.get_world_size()))
    network, done = torch.nn.Linear(4, 1), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, done = torch.load(f"{folder}/state.pt")
        network.load_state_dict(weights)
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    for epoch in range(done + 1, config["epochs"] + 1):
        for batch, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), targets).backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if context.get_world_rank() == 0:
                torch.save((network.state_dict(), epoch), f"{folder}/state.pt")
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            loss = torch.nn.functional.mse_loss(network(rows.tensors[0]), rows.tensors[1])
            ray.train.report({"loss": loss.item()}, checkpoint=checkpoint)
