"""Relation prediction in many worlds of logical rules, as in GraphLog."""

from trainables.graphlog.trainable import GraphLog

__all__ = ["GraphLog"]
