"""Plain data sets and models, as a user would write them. Our side and the peers of fine_tuning.py both use them."""

import random
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, Subset, TensorDataset

import orchestration

ENCODER, LANGUAGE_MODEL, BACKBONE = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "resnet18.a1_in1k",
)


def sentences(folder, count):
    """Sentences from the books in a folder, each with its book's number."""
    found = []
    for label, book in enumerate(sorted(Path(folder).glob("*.txt"))):
        text = " ".join(book.read_text(encoding="utf-8-sig").split())
        found += [(sentence, label) for sentence in re.split(r"(?<=[.?!]) ", text) if len(sentence) > 40]
    return random.Random(0).sample(found, count)


def write_photos(folder, count):
    """JPEG files of 256 x 256, cut from scikit-learn's two photographs. A class is the left or right half of one."""
    from sklearn.datasets import load_sample_images

    photos, draw = load_sample_images().images, random.Random(0)
    for number in range(count):
        label = number % 4
        left, top = draw.randrange(60) + 320 * (label % 2), draw.randrange(170)
        Image.fromarray(photos[label // 2][top : top + 256, left : left + 256]).save(f"{folder}/{number}-{label}.jpg")


class Photos(Dataset):
    def __init__(self, files, size):
        self.files, self.size = files, size

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        left, top = random.randrange(64), random.randrange(64)
        with Image.open(self.files[row]) as photo:
            crop = photo.convert("RGB").crop((left, top, left + 192, top + 192)).resize((self.size, self.size))
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1) / 255, int(self.files[row].stem[-1])


def split(dataset):
    cut = len(dataset) * 4 // 5
    return orchestration.Splits(Subset(dataset, range(cut)), Subset(dataset, range(cut, len(dataset))))


class Case(orchestration.Trainable):
    class Data(orchestration.DataSettings):
        path: Path
        rows: int

    class Model(orchestration.Settings):
        width: int = 64
        dropout: float = 0.1

    def loss(self, model, batch):
        *inputs, labels = batch
        return F.cross_entropy(model(*inputs), labels)


class HeadOn(nn.Module):
    def __init__(self, encoder, features, settings):
        super().__init__()
        self.encoder = encoder.requires_grad_(False).eval()
        self.head = nn.Sequential(
            nn.Linear(features, settings.width), nn.ReLU(), nn.Dropout(settings.dropout), nn.Linear(settings.width, 4)
        )

    def train(self, mode=True):
        super().train(mode)
        self.encoder.eval()
        return self

    def features(self, *inputs):
        return self.encoder(*inputs)

    def forward(self, *inputs):
        return self.head(self.features(*inputs))


class HeadOnText(HeadOn):
    def features(self, tokens, mask):
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class FrozenText(Case):
    def data(self, settings):
        from transformers import AutoTokenizer

        texts, labels = zip(*sentences(settings.path, settings.rows), strict=True)
        tokens = AutoTokenizer.from_pretrained(ENCODER)(
            list(texts), padding="max_length", truncation=True, max_length=32, return_tensors="pt"
        )
        return split(TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels)))

    def model(self, settings, data):
        from transformers import AutoModel

        return HeadOnText(AutoModel.from_pretrained(ENCODER), 384, settings)


class Jpeg(Case):
    size = 32

    def data(self, settings):
        return split(Photos(sorted(Path(settings.path).glob("*.jpg"))[: settings.rows], self.size))

    def model(self, settings, data):
        return nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * 8 * 8, settings.width), nn.ReLU(), nn.Dropout(settings.dropout)),
            nn.Linear(settings.width, 4),
        )


class FrozenResnet(Jpeg):
    size = 96

    def model(self, settings, data):
        import timm

        return HeadOn(timm.create_model(BACKBONE, pretrained=True, num_classes=0), 512, settings)


class Lora(Case):
    class Model(orchestration.Settings):
        rank: int = 8
        alpha: float = 16

    def data(self, settings):
        from transformers import AutoTokenizer

        text = " ".join(text for text, _ in sentences(settings.path, 4 * settings.rows))
        tokens = torch.tensor(AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, verbose=False)["input_ids"])
        return split(TensorDataset(tokens[: 32 * settings.rows].view(-1, 32)))

    def model(self, settings, data):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        adapters = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL), adapters)

    def loss(self, model, batch):
        return model(input_ids=batch[0], labels=batch[0], use_cache=False).loss
