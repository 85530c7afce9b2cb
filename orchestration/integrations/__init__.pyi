from .lightning import LightningCallback
from .transformers import TransformersCallback

__all__ = ["LightningCallback", "TransformersCallback"]
