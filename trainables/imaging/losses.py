"""Losses. Each is a mean over samples, so that a batch gives the same gradient however it is split."""

import inspect
from typing import Any

import torch
from monai import losses
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import SettingError, Splits, resolve, suggest
from trainables.imaging.settings import LOSSES, NetworkSettings

_TUNABLE = {"focal": losses.FocalLoss, "tversky": losses.TverskyLoss, "dice": losses.DiceLoss}


class Loss(nn.Module):
    """Takes scores, and targets of their shape: ones and zeros, or standardised values."""

    shares: Tensor
    weights: Tensor

    def __init__(self, settings: NetworkSettings, data: Splits) -> None:
        super().__init__()
        info = data.info
        self.regresses = info["task"] == "regression"
        self.overlaps = any(sum(classes) > 1 for classes in zip(*info.get("members", ()), strict=True))
        count = len(info.get("classes") or info["columns"]["values"])
        shares, weights = torch.full([count], 1 / count), torch.ones(count)
        if data.loss_weights is not None and data.class_weights:
            # Scaled to a mean of 1 over the training data. Scaled within a batch, they would cancel in a small one.
            shares = data.loss_weights
            weights = shares / (shares * data.class_weights.frequency.float()).sum()
        self.register_buffer("shares", shares.clone())
        self.register_buffer("weights", shares.clone() if self.overlaps else weights)

        known, arguments = LOSSES[info["task"]], settings.loss_args
        name = next(iter(known)) if settings.loss == "auto" else settings.loss
        self.terms, self.own, self.parts = known.get(name, ()), None, nn.ModuleDict()
        if not self.terms and not set(name) & {".", ":"}:
            raise SettingError("model.loss", f"'{name}' is not a loss for {info['task']}. {suggest(name, known)}")
        try:
            if not self.terms:
                weight = {} if data.loss_weights is None else {"weight": weights}
                self.own = resolve("model.loss", name)(**weight | arguments)
                return
            # Where there is a focal term, the arguments are its own.
            for term in filter(self.terms.__contains__, _TUNABLE):
                fixed = {"reduction": "none"} | ({"use_softmax": not self.overlaps} if term == "focal" else {})
                self.parts[term], arguments = _TUNABLE[term](**fixed, **_plain(term, arguments)), {}
            if arguments:
                raise TypeError("it takes no arguments")
        except (TypeError, ValueError) as error:
            raise SettingError("model.loss", f"{name} can't be made: {error}.") from None

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.overlaps else scores.softmax(1)

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(scores.device.type, enabled=False):
            if self.own:
                return self.own(scores, target)
            return torch.stack([self._term(name, scores, target) for name in self.terms]).sum()

    def _term(self, name: str, scores: Tensor, target: Tensor) -> Tensor:
        if name == "cross_entropy" and self.overlaps:
            values, weights = F.binary_cross_entropy_with_logits(scores, target, reduction="none"), self.weights
        elif name == "cross_entropy":
            values, weights = -target * scores.log_softmax(1), self.weights
        elif name == "focal":
            values, weights = self.parts[name](scores, target), self.weights
        elif name in self.parts:
            values, weights = self.parts[name](self.probabilities(scores), target), self.shares
        else:
            errors = (scores if self.regresses else self.probabilities(scores)) - target
            values, weights = errors.square() if name == "mse" else errors.abs(), self.shares
            if not (self.regresses or self.overlaps):
                values = values * torch.einsum("bc...,c->b...", target, self.weights)[:, None]
                weights = torch.full_like(weights, 1 / len(weights))
        return values.reshape(*scores.shape[:2], -1).mean((0, 2)) @ weights


def _plain(term: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of MONAI's arguments that leave a value for each sample and class."""
    accepted = inspect.signature(_TUNABLE[term]).parameters
    known = [key for key in ("alpha", "beta", "gamma", "smooth_nr", "smooth_dr", "squared_pred") if key in accepted]
    for key in set(arguments) - set(known):
        raise SettingError(f"model.loss_args.{key}", f"is not an argument of {term}. {suggest(key, known)}")
    return arguments
