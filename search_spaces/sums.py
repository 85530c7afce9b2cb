"""Additions as text, such as `17+48=65`, made up on the spot."""

import random

import torch
from torch.utils.data import TensorDataset

from orchestration import DataSettings, Splits
from trainables.language_model import LanguageModel

LENGTH = 32


class Sums(LanguageModel):
    class Data(DataSettings):
        below: int = 10
        sequences: int = 2000

    def data(self, settings: Data) -> Splits:
        pairs = (
            (random.randrange(settings.below), random.randrange(settings.below)) for _ in range(settings.sequences * 6)
        )
        text = "".join(f"{first}+{second}={first + second}\n" for first, second in pairs).encode()
        tokens = torch.tensor(list(text[: settings.sequences * (LENGTH + 1)])).reshape(-1, LENGTH + 1)
        info = {"tokenizer": None, "separator": ord("\n"), "vocabulary": 64, "sequence_length": LENGTH}
        return Splits(TensorDataset(tokens), info=info, tokens_per_sample=LENGTH)
