"""Whether a model's convolutions should use the channels-last layout."""

import warnings

from torch import nn

from orchestration.training.cohort import Cohort
from orchestration.training.evaluation.scoring import evaluate
from orchestration.training.model.ownership import has_tied_memory
from orchestration.training.run import Run


def gains_from_channels_last(run: Run) -> bool:
    """A fixed rule and not a timing, since a trial has to round the same way every time it runs."""
    pays = run.ranks.device.type == "cpu" or run.experiment.trainer.precision != "fp32"
    return (
        pays
        and run.experiment.trainer.strategy != "fsdp"
        and run.has_static_step
        and any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in run.model.modules())
        and not has_tied_memory(run.model)
        and not (run.ranks.device.type == "cpu" and any(map(_crashes_in_channels_last, run.model.modules())))
    )


def _crashes_in_channels_last(module: nn.Module) -> bool:
    """oneDNN 3.14 (torch 2.16) corrupts memory for a strided 1x1 convolution with fewer channels than a CPU vector."""
    if not isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return False
    return max(module.kernel_size) == 1 < max(module.stride) and module.weight.shape[1] < 16


def works_in_channels_last(run: Run) -> bool:
    """Code that calls `.view` on a convolution's output doesn't."""
    try:
        with warnings.catch_warnings(action="ignore"):  # metrics complain of what one batch lacks
            Cohort([run]).take_step()
            evaluate(run, "val", most_batches=1)
    except RuntimeError:
        return False
    return True
