"""Segmentation, classification and regression on 2D and 3D images that a CSV manifest lists."""

from trainables.imaging.data import load_splits
from trainables.imaging.settings import ImageSettings
from trainables.imaging.trainable import Imaging

__all__ = ["ImageSettings", "Imaging", "load_splits"]
