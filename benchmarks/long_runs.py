"""One long run of a CNN or a small GPT on made-up data: as trainables, and in a bare loop that an expert has tuned.

`python long_runs.py NAME DEVICE SAMPLES EPOCHS` runs the bare loop, and prints the time at which each epoch ended.
"""

import json
import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from orchestration import DataSettings, Splits, Trainable
from trainables.language_model.networks import Gpt, NetworkSettings

VOCABULARY = 8192


class Residual(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return images + super().forward(images)


def convolution(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


class LongRun(Trainable):
    class Data(DataSettings):
        samples: int
        is_small: bool

    def data(self, settings: Data) -> Splits:
        self.is_small = settings.is_small
        generator = torch.Generator().manual_seed(0)
        return Splits(
            *(TensorDataset(*self.made_up(count, generator)) for count in (settings.samples, settings.samples // 8))
        )


class Cnn(LongRun):
    """The size of a ResNet-18, on images like CIFAR-10's."""

    batch_size, samples = 256, 51_200

    def made_up(self, count: int, generator: torch.Generator) -> list[Tensor]:
        images = torch.randint(256, (count, 3, 32, 32), generator=generator, dtype=torch.uint8)
        return [images, images[:, 0, 0, 0].long() % 10]

    def model(self, settings: object, data: Splits) -> nn.Module:
        widths = [4] if self.is_small else [64, 128, 256, 512]
        layers = []
        for before, width in zip([3, *widths], widths, strict=False):
            layers += [convolution(before, width, 1 if before == 3 else 2)]
            layers += [Residual(*(convolution(width, width) for _ in range(3)))]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(model(batch[0] / 255), batch[1])


class SmallGpt(LongRun):
    """6 layers of 384, on sequences of 256 tokens."""

    batch_size, samples = 64, 8_192

    def made_up(self, count: int, generator: torch.Generator) -> list[Tensor]:
        return [torch.randint(VOCABULARY, (count, 5 if self.is_small else 257), generator=generator)]

    def model(self, settings: object, data: Splits) -> nn.Module:
        return Gpt(NetworkSettings(width=12 if self.is_small else 384, layers=6, heads=6), VOCABULARY)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())


def bare_epochs(trainable: Cnn | SmallGpt, device: str, samples: int, epochs: int) -> Iterator[float]:
    """On a GPU: data on the device, bf16, channels-last, and the whole step with fused AdamW in one CUDA graph."""
    torch.backends.cudnn.benchmark = on_gpu = device != "cpu"
    torch.set_num_threads(1)
    splits = trainable.data(trainable.Data(samples=samples, is_small=not on_gpu))
    train, val = ([column.to(device) for column in split.tensors] for split in (splits.train, splits.val))
    model = trainable.model(None, splits).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=on_gpu)
    rows, total = torch.arange(trainable.batch_size, device=device), torch.zeros((), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = trainable.loss(model, [column[rows] for column in train])
        loss.backward()
        optimizer.step()
        total.add_(loss.detach())

    if on_gpu:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(3):
                step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
    for _ in range(epochs):
        model.train()
        for drawn in torch.randperm(samples, device=device).split(trainable.batch_size):
            rows.copy_(drawn)
            (graph.replay if on_gpu else step)()
        model.eval()
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            batches = zip(*(column.split(trainable.batch_size) for column in val), strict=True)
            losses = torch.stack([total, *(trainable.loss(model, list(batch)) for batch in batches)])
        assert losses.isfinite().all()
        yield time.time()


if __name__ == "__main__":
    name, device, *sizes = sys.argv[1:]
    print(json.dumps(list(bare_epochs(globals()[name](), device, *map(int, sizes)))))
