"""Questions about tables, answered by programs that are learned from the answers alone."""

from trainables.table_qa.trainable import TableQa

__all__ = ["TableQa"]
