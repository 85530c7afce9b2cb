"""Classification or regression on a table."""

from trainables.tabular.trainable import Tabular

__all__ = ["Tabular"]
