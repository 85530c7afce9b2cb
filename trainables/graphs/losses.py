"""Any of torch's losses, given scores and targets in the form that it takes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import Named, SettingError, resolve, suggest
from trainables.graphs.encoding import Info

_KEY = "model.loss"
_TAKE_CLASS_NUMBERS = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_TAKE_LOG_PROBABILITIES = (nn.NLLLoss, nn.KLDivLoss)
_ONE_AGAINST_THE_REST = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)
_FOR_CLASSES = (*_TAKE_CLASS_NUMBERS, *_TAKE_LOG_PROBABILITIES, *_ONE_AGAINST_THE_REST)
_FOR_NUMBERS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)
_KNOWN = {loss.__name__: loss for loss in (*_FOR_CLASSES, *_FOR_NUMBERS)}


class Loss(nn.Module):
    """It also says what the scores mean. For regression, the network works on a standardised target."""

    def __init__(self, chosen: Named | None, info: Info, penalty: Tensor | None) -> None:
        super().__init__()
        self.classes = len(info.get("classes", ()))
        chosen = chosen or Named(name="CrossEntropyLoss" if self.classes else "MSELoss")
        arguments = {
            name: torch.tensor(value, dtype=torch.float32) if name in ("weight", "pos_weight") else value
            for name, value in chosen.arguments.items()
        }
        try:
            self.function = _find(chosen.name)(**arguments | ({} if penalty is None else {"reduction": "none"}))
        except (TypeError, ValueError) as error:
            raise SettingError(_KEY, f"{chosen.name} refused its arguments: {error}") from None
        if not self.classes and isinstance(self.function, _FOR_CLASSES):
            raise SettingError(_KEY, f"{chosen.name} is for classes, and the task is regression. See data.task.")
        self.penalty = None if penalty is None else nn.Buffer(penalty.clone())
        self.is_for_counts = isinstance(self.function, nn.PoissonNLLLoss)
        fit = {} if self.is_for_counts else info.get("target_fit", {})
        self.mean: float = fit.get("mean", 0.0)
        self.scale: float = fit.get("scale", 1.0)

    def forward(self, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
        """The mean loss, and the count or weight that it is over."""
        with torch.autocast(scores.device.type, enabled=False):  # on a GPU, autocast refuses BCELoss
            losses = self.function(*self._arguments(scores.float(), target))
        if self.penalty is None:
            return losses, target.shape[0]
        weights = self.penalty[target]
        total = weights.sum()
        return (losses.reshape(len(target), -1).mean(1) * weights).sum() / total.clamp(min=1e-12), total

    def prediction(self, scores: Tensor) -> Tensor:
        """Probabilities, or numbers on the target's own scale."""
        if not self.classes:
            values = scores[:, 0].double()
            return values.exp() if self.is_for_counts and self.function.log_input else values * self.scale + self.mean
        scores = scores.float()
        return (F.logsigmoid(scores) if isinstance(self.function, _ONE_AGAINST_THE_REST) else scores).softmax(1)

    def _arguments(self, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        function = self.function
        if not self.classes:
            return scores[:, 0], ((target - self.mean) / self.scale).float()
        if isinstance(function, _TAKE_LOG_PROBABILITIES):
            scores = scores.log_softmax(1)
        if isinstance(function, _TAKE_CLASS_NUMBERS) or not isinstance(function, tuple(_KNOWN.values())):
            return scores, target
        one_hot = (target[:, None] == torch.arange(self.classes, device=target.device)).float()
        one_hot = 2 * one_hot - 1 if isinstance(function, nn.SoftMarginLoss) else one_hot
        return scores.sigmoid() if isinstance(function, nn.BCELoss) else scores, one_hot


def inconsistency(probabilities: Tensor, without_dropout: Tensor) -> Tensor:
    """The squared distance to sharpened predictions, after GRAND (Feng et al. 2020). It needs no labels."""
    sharpened = without_dropout.square()  # a temperature of 0.5
    return (probabilities - sharpened / sharpened.sum(1, keepdim=True)).square().sum(1).mean()


def _find(name: str) -> Any:
    if set(name) & {".", ":"}:
        return resolve(_KEY, name)
    if found := [loss for known, loss in _KNOWN.items() if known.lower() in (name.lower(), f"{name.lower()}loss")]:
        return found[0]
    raise SettingError(_KEY, f"'{name}' is not a torch loss of one score and one target. {suggest(name, _KNOWN)}")
