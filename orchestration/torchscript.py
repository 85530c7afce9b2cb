"""Lets MONAI and PyTorch Geometric import on torch 2.16, which has removed TorchScript's decorators.

Both libraries still put those on a few classes, which work just as well as plain Python.
"""

import torch


def _leave_as_python(definition: type) -> type:
    if not isinstance(definition, type):
        raise AttributeError("torch has removed torch.jit.script. Use torch.compile or torch.export.")
    return definition


def restore_class_decorators() -> None:
    for name in ("script", "interface"):
        vars(torch.jit).setdefault(name, _leave_as_python)
