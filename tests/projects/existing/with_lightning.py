import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from orchestration.integrations import LightningCallback


class Classifier(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.network(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def train(lr, epochs, patience=9, overfits=False):
    L.seed_everything(0)
    inputs = torch.randn(96, 4)
    labels = (inputs.sum(1) > 0).long()
    labels[64:] ^= overfits
    training = DataLoader(TensorDataset(inputs[:64], labels[:64]), batch_size=16, shuffle=True)
    validation = DataLoader(TensorDataset(inputs[64:], labels[64:]), batch_size=32)
    callbacks = [LightningCallback(), ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss", patience=patience)]
    trainer = L.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=callbacks)
    trainer.fit(Classifier(lr), training, validation)
    trainer.test(dataloaders=validation, ckpt_path="best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=4)
    train(**vars(parser.parse_args()))
