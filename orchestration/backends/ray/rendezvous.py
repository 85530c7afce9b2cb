"""How a trial's workers find each other, and form their process group."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from orchestration.ranks import LONGEST_WAIT
from orchestration.ray_internals.train import TorchBackend


@dataclass
class FileRendezvous(TorchConfig):
    """For a private Ray. Torch's usual TCP store listens on every interface."""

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


@dataclass
class NetworkRendezvous(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NetworkBackend


class _NetworkBackend(TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_use_rays_interface)
        super().on_start(worker_group, backend_config)


def _use_rays_interface() -> None:
    """Left alone, gloo listens on the address of the host's name, which on many systems is a loopback one."""
    ours = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ours for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
