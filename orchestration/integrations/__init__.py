"""Callbacks that make a Lightning or a Transformers `Trainer` a trial. Outside a trial they do nothing."""

import lazy_loader

# Each imports its library, which may not be installed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
