"""Two small trainings with six settings each. Both sides of real_search.py run this code."""

import functools
import math
import tempfile
from pathlib import Path

import networks
import torch
from torch import nn
from torch.nn import functional as F

import orchestration
from trainables.language_model.networks import Gpt, NetworkSettings

EPOCHS = 10
SPACE = {
    "lr": {"loguniform": [1e-5, 1e-1]},
    "weight_decay": {"loguniform": [1e-4, 1]},
    "beta1": {"uniform": [0.5, 0.99]},
    "beta2_gap": {"loguniform": [1e-4, 0.2]},
    "warmup": {"uniform": [0, 0.3]},
    "dropout": {"uniform": [0, 0.6]},
}


@functools.cache
def load(task, path):
    """Training inputs and targets, then validation ones."""
    if task == "cnn":
        images, labels, val_images, val_labels = networks.fashion_mnist(path, flat=False)
        return images[:3200].clone(), labels[:3200], val_images[:1500].clone(), val_labels[:1500]
    text = torch.tensor(list(Path(path).read_bytes()))
    rows = text[: len(text) // 65 * 65].view(-1, 65)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[200:, :-1], rows[200:, 1:], rows[:200, :-1], rows[:200, 1:]


def train(params, seed=None):
    """Yields each epoch's validation loss, and the state to save. AdamW, with a warm-up and a cosine decay."""
    trial = orchestration.current_trial()
    torch.set_num_threads(1)
    torch.manual_seed(trial.seed if seed is None else seed)
    inputs, targets, val_inputs, val_targets = load(params["task"], params["path"])
    if params["task"] == "cnn":
        *layers, last = networks.cnn()
        model = nn.Sequential(*layers, nn.Dropout(params["dropout"]), last).to(memory_format=torch.channels_last)
        batch, steps = 64, 50
    else:
        model = Gpt(NetworkSettings(width=48, layers=2, heads=2, dropout=params["dropout"]), 256)
        batch, steps = 12, 40
    betas = params["beta1"], 1 - params["beta2_gap"]
    optimizer = torch.optim.AdamW(model.parameters(), betas=betas, weight_decay=params["weight_decay"], fused=True)
    done = 0
    if trial.checkpoint:
        weights, moments, generator, done = torch.load(trial.checkpoint / "state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(generator)

    def loss_of(inputs, targets):
        return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    for epoch in range(done, EPOCHS):
        model.train()
        for step, rows in enumerate(torch.randperm(len(inputs))[: batch * steps].split(batch), epoch * steps + 1):
            share = step / (EPOCHS * steps)
            factor = min(1, share / max(params["warmup"], 1e-9)) * (1 + math.cos(math.pi * share)) / 2
            optimizer.param_groups[0]["lr"] = params["lr"] * factor
            optimizer.zero_grad()
            loss_of(inputs[rows], targets[rows]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses = list(map(loss_of, val_inputs.split(100), val_targets.split(100)))
        yield (
            float(sum(losses) / len(losses)),
            (model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), epoch + 1),
        )


def as_a_trial(params):
    for loss, state in train(params):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, f"{folder}/state.pt")
            orchestration.current_trial().report({"val_loss": loss}, checkpoint=folder)
