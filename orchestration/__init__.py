"""Experiment orchestration for PyTorch on Ray."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so that `--help` and `status` don't wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
