"""A head on a frozen encoder, with the habits that could make sharing it go wrong. Work is counted in files."""

import copy
import os
import time

import torch
from torch import nn
from torch.nn import functional as F
from toy import Augmented, points, strike

from orchestration import DataSettings, Output, Settings, Splits, Trainable

GAIN = 1.0


def count(name):
    with open(os.path.join(os.environ.get("TOY_COUNTS", "."), f"{name}.count"), "a") as file:
        file.write(".")


class Decoded(Augmented):
    scale = 1.0

    def __getitem__(self, row):
        count("items")
        time.sleep(0.002)
        inputs, label, _ = super().__getitem__(row)
        return inputs * self.scale, label


class Encoder(nn.Module):
    def __init__(self, settings):
        super().__init__()
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.default_generator.manual_seed(settings.base)
            self.first, self.second = nn.Linear(6, 512), nn.Linear(512, 512)
        self.norm = nn.BatchNorm1d(512) if settings.habit == "batch norm" else nn.Identity()
        self.dropout = nn.Dropout(0.5 * (settings.habit == "dropout"))
        self.limit = settings.limit

    def forward(self, inputs):
        count("encodings")
        time.sleep(0.01)
        return self.norm(self.second(self.dropout(self.first(inputs.clamp(max=self.limit) * GAIN).tanh())))


class Frozen(Trainable):
    class Data(DataSettings):
        is_slow: bool = False

    class Model(Settings):
        width: int = 8
        base: int = 0
        limit: float = 100.0
        habit: str = ""
        amount: float = 1.0

    def data(self, settings):
        if settings.is_slow:
            return Splits(Decoded(32), Decoded(16), Decoded(8))
        return Splits(*(torch.utils.data.TensorDataset(*points(rows, rows)) for rows in (32, 16, 8)))

    def model(self, settings, data):
        global GAIN
        self.settings, self.train_data = settings, data.train
        head = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(512, settings.width))
        model = nn.Sequential(self.encoder(settings), head, nn.Linear(settings.width, 2))
        if settings.habit == "hook":
            model[0].first.register_forward_hook(lambda _, __, output: setattr(self, "features", output))
        GAIN = settings.amount if settings.habit == "global" else 1.0
        if settings.habit in ("transform", "curriculum"):
            data.train.scale = settings.amount if settings.habit == "transform" else 1.0
        return model

    def encoder(self, settings):
        return Encoder(settings).requires_grad_(False)

    def loss(self, model, batch):
        inputs, labels = batch
        logits = model(inputs.mul_(2))
        return F.cross_entropy(logits + self.features[:, :2] if self.settings.habit == "hook" else logits, labels)

    def step(self, model, update):
        strike(update.step)
        habit, amount = self.settings.habit, self.settings.amount
        if update.step == 5:
            if habit == "thaw":
                model[0].second.requires_grad_()
            if habit == "edit":
                model[0].second.weight.data.mul_(amount)
            if habit == "attribute":
                model[0].limit = amount
            if habit == "copy":
                twin = copy.deepcopy(model[0])
                twin.second.weight.data.zero_()
                assert torch.equal(twin(torch.ones(1, 6))[0], twin.second.bias)
            if habit == "error" and amount == 1:
                raise ValueError("the user's own mistake")
        if habit == "curriculum":
            self.train_data.scale = 1 + amount * (update.step >= 5)
        update(self.loss)


class Unfrozen(Frozen):
    def encoder(self, settings):
        return nn.Linear(6, 512)


class Table(Trainable):
    """A frozen table of embeddings, under a head that can be fused."""

    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.arange(1600) % 1000, torch.arange(1600) % 2)

    def model(self, settings, data):
        table = torch.randn(1000, 128, generator=torch.Generator().manual_seed(0))
        return nn.Sequential(nn.Embedding.from_pretrained(table), nn.Linear(128, 2))

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class OnlyWithoutGradients(Frozen):
    def encoder(self, settings):
        return Encoder(settings)

    def loss(self, model, batch):
        with torch.no_grad():
            features = model[0](batch[0])
        return F.cross_entropy(model[1:](features), batch[1])


class Pretrained(Trainable):
    """A real encoder, of which the last layer or some adapters are trained."""

    class Model(Settings):
        rank: int = 0

    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.randint(1000, 2000, (20, 12)), torch.arange(20) % 2)

    def model(self, settings, data):
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        if settings.rank:
            from peft import LoraConfig, get_peft_model

            return get_peft_model(model, LoraConfig(r=settings.rank, lora_dropout=0.1, task_type="SEQ_CLS"))
        for part in (model.bert.embeddings, *model.bert.encoder.layer[:-1]):
            part.requires_grad_(False).eval()
        return model

    def loss(self, model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss


class WithAttentions(Trainable):
    class Model(Settings):
        trains_last_layer: bool

    def data(self, settings):
        return torch.utils.data.TensorDataset(torch.randint(1000, 2000, (40, 12)), torch.arange(40) % 2)

    def model(self, settings, data):
        from transformers import AutoModel

        encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", attn_implementation="eager")
        encoder.requires_grad_(False).eval().encoder.layer[-1].requires_grad_(settings.trains_last_layer)
        encoder.pooler.activation = Counted()
        return nn.ModuleDict({"encoder": encoder, "head": nn.Linear(384, 2)})

    def loss(self, model, batch):
        output = model.encoder(batch[0], output_attentions=True)
        loss = F.cross_entropy(model.head(output.last_hidden_state[:, 0]), batch[1])
        return Output(loss + torch.stack(output.attentions).square().mean(), log={"maps": len(output.attentions)})


class Counted(nn.Module):
    def forward(self, values):
        count("passes")
        return values


class Distilled(Frozen):
    def model(self, settings, data):
        self.settings, self.teacher = settings, self.encoder(settings)
        return nn.Sequential(nn.Linear(6, settings.width), nn.Linear(settings.width, 512))

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), self.teacher(batch[0]))


class CutInCollate(Frozen):
    rows = 8

    def model(self, settings, data):
        self.rows = 4
        return super().model(settings, data)

    def collate(self, samples):
        return super().collate(samples[: self.rows])
