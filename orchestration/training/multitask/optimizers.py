"""An optimizer for the shared module, and one for each head."""

from torch import nn
from torch.optim import Optimizer

from orchestration.config import experiment as settings
from orchestration.errors import SettingError
from orchestration.training.optim.optimizer_modes import has_modes
from orchestration.training.optim.optimizers import (
    build_optimizer,
    has_fusable_update,
    optimizer_class,
    parameter_groups,
)


def build_part_optimizer(experiment: settings.Experiment, part: str, module: nn.Module) -> Optimizer | None:
    """For the `shared` module or a `head`. Groups match names such as `head.bias`, and may be for the other part."""
    key = f"optimizers.{part}" if part in experiment.optimizers else "optimizer"
    chosen = experiment.optimizers.get(part, experiment.optimizer)
    is_frozen = experiment.tasks.freeze == {"head": "heads"}.get(part, part)
    named = {} if is_frozen else dict(module.named_parameters(part))  # also those that a step may thaw
    groups = parameter_groups(key, chosen, named, may_miss=True)
    return build_optimizer(key, chosen, groups, has_fusable_update(module, named.values())) if named else None


def check_part_optimizers(experiment: settings.Experiment, model: nn.Module) -> None:
    for name in set(experiment.optimizers) - {"shared", "head"}:
        raise SettingError(f"optimizers.{name}", "should be shared or head, with several tasks.")
    named = {f"optimizers.{part}": chosen for part, chosen in experiment.optimizers.items()}
    for key, chosen in (named | {"optimizer": experiment.optimizer}).items():
        if has_modes(optimizer_class(key, chosen)):
            raise SettingError(key, "swaps weights in train() and eval(), which can't go with several tasks.")
        parameter_groups(key, chosen, dict(model.named_parameters()))
