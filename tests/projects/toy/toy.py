"""Small trainables whose behaviour tests can steer from the experiment file and the environment."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from orchestration import DataSettings, Output, Settings, Splits, Trainable


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    return inputs, (inputs[:, 0] + inputs[:, 1] * inputs[:, 2] > 0.5).long()


class Augmented(Dataset):
    def __init__(self, count):
        self.inputs, self.labels = points(count, 0)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        noise = random.gauss(0, 1) + np.random.normal() + torch.randn(6)
        return self.inputs[row] + 0.1 * noise, self.labels[row], row


def strike(step):
    """TOY_STRIKE="STEP ACTION MARKER [RANK]" does something drastic before a step, once."""
    when, action, marker, *rank = os.environ.get("TOY_STRIKE", "-1 - -").split()
    if step != int(when) or rank not in ([], [os.environ.get("RANK")]):
        return
    try:
        Path(marker).touch(exist_ok=action.startswith("always"))
    except FileExistsError:
        return
    action = action.removeprefix("always-")
    if action == "interrupt":  # what a second Ctrl-C does: no time to save
        raise KeyboardInterrupt
    if action == "hang":
        time.sleep(10_000)
    os.kill(os.getpid(), getattr(signal, action))


class Toy(Trainable):
    class Data(DataSettings):
        rows: int = 160
        val_rows: int = 101
        test_rows: int = 0
        augment: bool = False

    class Model(Settings):
        width: int = 16
        dropout: float = 0.0
        batch_norm: bool = False
        fail_at: int | None = None
        nan_at: int | None = None
        pause: float = 0.0
        free: dict[str, object] = {}  # noqa: RUF012

    def data(self, settings):
        def plain(count, seed):
            return TensorDataset(*points(count, seed), torch.arange(count)) if count else None

        train = Augmented(settings.rows) if settings.augment else plain(settings.rows, 0)
        return Splits(train, plain(settings.val_rows, 1), plain(settings.test_rows, 2))

    def model(self, settings, data):
        self.settings = settings
        return nn.Sequential(
            nn.Linear(6, settings.width, bias=not settings.batch_norm),
            nn.BatchNorm1d(settings.width) if settings.batch_norm else nn.Identity(),
            nn.Tanh(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.width, 2),
        )

    def loss(self, model, batch):
        inputs, labels, rows = batch
        logits = model(inputs)
        return Output(F.cross_entropy(logits, labels), logits.softmax(1), labels, log={"row": rows.float().mean()})


class Steered(Toy):
    def step(self, model, update):
        strike(update.step)
        time.sleep(self.settings.pause)
        time.sleep(3 * (Path(os.environ.get("TOY_GATE", "/absent")).exists()))  # slow while a test needs time
        if update.step == self.settings.fail_at:
            raise ValueError("the user's own mistake")
        if update.step == self.settings.nan_at:
            model[0].weight.data.fill_(float("nan"))
        if update.step == 0 and (greeting := os.environ.get("TOY_GREETING")):
            print(f"{greeting} from rank {os.environ.get('RANK')}")
        update(self.loss)


class Measured(Steered):
    def metrics(self, data):
        from torchmetrics import AUROC, Accuracy, F1Score
        from torchmetrics.classification import MulticlassStatScores

        return {
            "accuracy": Accuracy("multiclass", num_classes=2),
            "auroc": AUROC("multiclass", num_classes=2),
            "f1": F1Score("multiclass", num_classes=2, average="macro"),
            "counts": MulticlassStatScores(2, average="micro"),
        }


class Scripted(Steered):
    """Its validation loss at each epoch is `model.free.scores`, plus `offset`, plus what its seed brings."""

    def model(self, settings, data):
        model = super().model(settings, data)
        self.seed = torch.initial_seed()
        model.register_buffer("steps", torch.tensor(0))
        return model

    def step(self, model, update):
        super().step(model, update)
        model.steps += 1

    def evaluate(self, model, batch):
        script = self.settings.free
        luck = script.get("luck", 0.0) * random.Random(f"{self.seed} {script.get('offset')}").gauss(0, 1)
        by_seed = script.get("by_seed", {}).get(f"{script.get('offset')} {self.seed}", 0.0)
        score = script["scores"][model.steps // script["per_epoch"] - 1]
        return torch.tensor(score + script.get("offset", 0.0) + luck + by_seed)


class Cramped(Toy):
    """As on a GPU with room for `model.free.rows` rows."""

    def loss(self, model, batch):
        if len(batch[0]) > self.settings.free["rows"]:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().loss(model, batch)


class Splittable(Cramped):
    loss_is_per_sample = True


class Filed(Toy):
    """Its data is read from a file, on each node."""

    class Data(Toy.Data):
        path: Path

    def data(self, settings):
        return Augmented(int(settings.path.read_text()))


class Gan(Toy):
    def model(self, settings, data):
        return nn.ModuleDict({"generator": nn.Linear(6, 6), "critic": super().model(settings, data)})

    def parameters(self, model):
        return {name: network.parameters() for name, network in model.items()}

    def step(self, model, update):
        strike(update.step)
        update(self.loss, "critic")
        if update.step % 2:
            update(self.generator_loss, "generator")

    def loss(self, model, batch):
        real, fake = model["critic"](batch[0]), model["critic"](model["generator"](batch[0]).detach())
        return -(real.log_softmax(1)[:, 1] + fake.log_softmax(1)[:, 0]).mean()

    def generator_loss(self, model, batch):
        return -model["critic"](model["generator"](batch[0])).log_softmax(1)[:, 1].mean()
