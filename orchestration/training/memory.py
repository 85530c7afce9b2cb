"""How much memory a worker has left for cohorts and for results that trials share."""

import psutil
import torch

from orchestration import devices
from orchestration.data.memory_limit import memory_limit


def free_share(device: torch.device, cpus: float) -> float:
    """In bytes. Workers divide a machine's memory as they do its cores."""
    if device != devices.CPU:
        return devices.free_memory(device)
    free = min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)
    return max(0, free) * min(1, cpus / psutil.cpu_count())
