"""Forms a private Ray's process groups through a file. Torch's usual TCP store listens on every interface."""

import os
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from orchestration.training.ranks import LONGEST_WAIT


@dataclass
class FileRendezvous(TorchConfig):
    path: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_join, backend_config.backend, backend_config.path)


def _join(backend: str, path: str) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=size, timeout=LONGEST_WAIT)
