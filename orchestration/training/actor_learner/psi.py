"""Learned weights over data categories: one gains as far as its gradient agrees with that of held-out data."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import nn

from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.batches import load
from orchestration.data.order import Order, derive_seed
from orchestration.data.transfer import to_device
from orchestration.training.actor_learner.actor import Actor
from orchestration.training.loading.workload import Workload
from orchestration.training.model.modes import evaluating
from orchestration.training.trainable import Trainable, as_output


class CategoryWeights:
    """The update is MultiDDS's (Wang et al. 2020), with a disagreement counted as no agreement to keep it stable."""

    def __init__(self, experiment: Experiment, workload: Workload, sizes: dict[str, int], device: torch.device) -> None:
        assert experiment.actors.psi
        self.settings, self.device = experiment.actors.psi, device
        self.fetcher = workload.fetcher("val", device)
        self.order = Order(len(workload.splits.val), experiment.trainer.batch_size, derive_seed("psi", experiment.seed))
        self.logits = {name: math.log(size) for name, size in sizes.items()}
        self.agreement = dict.fromkeys(sizes, 0.0)
        self.cosines: dict[str, list[float]] = {}  # since the last update
        self.held_out: list[torch.Tensor | None] = []  # the gradient, for each parameter
        self.buffer: dict[Any, Any] = {}  # for held-out rows, apart from every actor's

    @property
    def chances(self) -> dict[str, float]:
        shares = torch.tensor(list(self.logits.values()), dtype=torch.float64).softmax(0)
        return dict(zip(self.logits, shares.tolist(), strict=True))

    def before_step(self, step: int, trainable: Trainable, model: nn.Module) -> None:
        rounds, rest = divmod(step, self.settings.every)
        if rest:
            return
        self.agreement |= {name: max(0.0, fmean(cosines)) for name, cosines in self.cosines.items()}
        self.cosines, total = {}, sum(self.agreement.values())
        for name, chance in self.chances.items():
            self.logits[name] += self.settings.lr * (self.agreement[name] - chance * total)
        with randomness.preserved(self.device):
            self.held_out = self._held_out_gradient(rounds, step, trainable, model)

    def compare(self, category: str, model: nn.Module) -> None:
        """Call this while the parameters hold the gradient of a batch of the category."""
        pairs = [
            (parameter.grad.to_dense().flatten(), held_out.to(parameter.device).flatten())
            for parameter, held_out in zip(model.parameters(), self.held_out, strict=False)
            if parameter.grad is not None and held_out is not None
        ]
        products = [
            torch.stack([gradient @ other, gradient @ gradient, other @ other]).cpu() for gradient, other in pairs
        ]
        both, first, second = sum(products, torch.zeros(3)).tolist()
        if math.isfinite(first * second) and second:
            self.cosines.setdefault(category, []).append(both / math.sqrt(first * second) if first else 0.0)

    def found_nothing_in(self, category: str) -> None:
        self.cosines.setdefault(category, []).append(0.0)

    def _held_out_gradient(
        self, rounds: int, step: int, trainable: Trainable, model: nn.Module
    ) -> list[torch.Tensor | None]:
        """It reaches no optimizer, and in evaluation mode the batch leaves no trace in batch norm's statistics."""
        [draw] = self.order.draws(rounds, rounds + 1)
        [(batch, _)] = next(load(self.fetcher, [[draw]], self.device))
        randomness.seed_all(derive_seed("psi", draw.seed))
        with evaluating(model):
            experience = trainable.act(model, batch, Actor(-1, step, self.chances, self.buffer, {}))
            if experience is None:
                return self.held_out
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            # cuDNN's recurrent layers have no backward in evaluation mode.
            with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
                loss = as_output(trainable.loss(model, to_device(experience, self.device))).loss
                found = dict(zip(trained, torch.autograd.grad(loss, trained, allow_unused=True), strict=True))
        return [
            None if (gradient := found.get(parameter)) is None else gradient.to_dense()
            for parameter in model.parameters()
        ]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("logits", "agreement", "cosines", "held_out", "buffer")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
