"""Graph networks for nodes and for whole graphs: citation graphs, molecules and connectomes."""

from trainables.graphs.settings import GraphSettings
from trainables.graphs.trainable import Graphs

__all__ = ["GraphSettings", "Graphs"]
