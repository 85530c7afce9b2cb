"""Trainables with actors, whose experience depends on all that an actor is given."""

import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toy import Steered, points, strike

from orchestration import Output, Splits, log_artifact


def once(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Remembering(Steered):
    """`model.free` steers it: `barren_from` a version, `mistake`, `dies_at` with a `marker`, `always_dies`."""

    def act(self, model, batch, actor):
        inputs, labels, rows = batch
        free = self.settings.free
        time.sleep(free.get("slow", 0))
        if "mistake" in free and 7 in rows:
            raise ValueError("a mistake in act")
        if "always_dies" in free or (actor.version >= free.get("dies_at", 1e9) and once(free["marker"])):
            os.kill(os.getpid(), signal.SIGKILL)
        if actor.version >= free.get("barren_from", 1e9) or torch.rand(()) < 0.2:
            return None
        for row in rows.tolist():
            actor.buffer.setdefault(row, []).append(actor.version)
        visits = torch.tensor([len(actor.buffer[row]) for row in rows.tolist()])
        actor.buffer[row] = actor.buffer.pop(row)
        actor.cache.setdefault(actor.number, []).append(float(model(inputs).mean()))
        if actor.version >= free.get("unsafe_from", 1e9):
            actor.buffer[row].append(Path())
        actor.log(others=sum(number in actor.cache for number in range(3)) - 1, visits=visits.float().mean())
        heard = sum(means[-1] for means in actor.cache.values()) + next(iter(actor.buffer)) / 100
        actor.cache[f"{actor.number} {actor.version} {row}"] = [0]
        return inputs + 0.1 * (torch.randn_like(inputs) + heard + visits[:, None]), labels, rows

    def evaluate(self, model, batch):
        return self.loss(model, batch)


class Served(Remembering):
    """Its first module can be served, and its last trains with an optimizer of its own."""

    def act(self, model, batch, actor):
        if "server_marker" in self.settings.free and actor.version >= 8:
            batch[0][0, 0] = 12345
        return super().act(model, batch, actor)

    def model(self, settings, data):
        def die_once(_, inputs):
            if (inputs[0] == 12345).any() and not torch.is_grad_enabled() and is_server() and once(marker):
                os.kill(os.getpid(), signal.SIGKILL)

        marker, model = settings.free.get("server_marker"), super().model(settings, data)
        model[0].register_forward_pre_hook(die_once)
        return model


def is_server():
    return "ServerRole" in Path("/proc/self/cmdline").read_text()


class SlowlyScored(Steered):
    """For ordinary training with an evaluator."""

    def evaluate(self, model, batch):
        time.sleep(self.settings.free.get("slow", 0))
        if "marker" in self.settings.free and once(self.settings.free["marker"]):
            os.kill(os.getpid(), signal.SIGKILL)
        log_artifact(str(os.getpid()).encode(), "scored-by.txt")
        return self.loss(model, batch)


class Mislabelled(Steered):
    """Three categories of one size. In `corrupted`, the labels are random."""

    version = 0  # that act() last had on held-out data

    def data(self, settings):
        inputs, labels = points(900, 0)
        labels[600:] = torch.randint(2, (300,))
        held_out = points(300, 1)
        categories = ["first"] * 300 + ["second"] * 300 + ["corrupted"] * 300
        return Splits(TensorDataset(inputs, labels), TensorDataset(*held_out), categories=categories)

    def model(self, settings, data):
        self.settings = settings
        return nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 2))

    def act(self, model, batch, actor):
        actor.log(**{f"seen_by_{actor.number}": 0 if "without_psi" in self.settings.free else actor.psi["corrupted"]})
        if actor.number < 0:
            self.version = actor.version
        if "samples_dropout" in self.settings.free:
            model.train()(batch[0])
            model.eval()
        return batch

    def step(self, model, update):
        strike(update.step)
        update(self.loss)

    def loss(self, model, batch):
        logits = model(batch[0])
        return Output(F.cross_entropy(logits, batch[1]), log={} if model.training else {"version": self.version})


class OtherHeldOut(Mislabelled):
    def data(self, settings):
        splits = super().data(settings)
        return Splits(splits.train, TensorDataset(*points(300, 2)), categories=splits.categories)


@dataclasses.dataclass(slots=True)
class Episode:
    inputs: np.ndarray
    labels: torch.Tensor
    reward: float

    def __post_init__(self):
        self.reward /= 2


class Unusual(Steered):
    """Its experience is a dataclass with an array, or none; `model.free.peeks` reads a weight."""

    def act(self, model, batch, actor):
        if "peeks" in self.settings.free:
            model[0].weight.sum()
        return Episode(batch[0].numpy().copy(), batch[1], 1.0) if batch[2][0] % 3 else None

    def loss(self, model, episode):
        episode.inputs -= episode.inputs.mean(0)
        logits = model(torch.from_numpy(episode.inputs))
        return Output(F.cross_entropy(logits, episode.labels), logits, episode.labels, log={"reward": episode.reward})

    def metrics(self, data):
        from torchmetrics import Accuracy

        return {"accuracy": Accuracy("multiclass", num_classes=2)}
