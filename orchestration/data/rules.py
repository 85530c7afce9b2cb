"""A folder's data is read and split as it was when its models were trained, also after those rules have changed.

Version 2:
- reads months, quarters and weeks as dates, divides cells at spaces, and refuses more first rows that look like data;
- holds out a share of the rows where version 1 took a share of the groups;
- in `tabular`, centres a column with extreme outliers on its median;
- in `imaging`, rounds a resampled size alike for every file format;
- in `table_qa`, sorts the rows of a tables.jsonl by their numbers, and refuses test questions that are validated on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

LATEST = 2


@dataclass
class Rules:
    version: int = LATEST
    have_mattered: bool = False  # the versions differ for the data at hand

    def apply_latest(self) -> bool:
        """Whether the latest rules apply. Ask only where the versions differ, since asking is recorded."""
        self.have_mattered = True
        return self.version == LATEST


_current: ContextVar[Rules] = ContextVar("rules")


def current() -> Rules:
    return _current.get(Rules())


@contextmanager
def following(version: int) -> Iterator[Rules]:
    token = _current.set(rules := Rules(version))
    try:
        yield rules
    finally:
        _current.reset(token)
