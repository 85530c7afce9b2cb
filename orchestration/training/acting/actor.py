"""What a trainable's `act` is given besides the model and a batch."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any


class Buffer(MutableMapping[Any, Any]):
    """Notes each key that is used, since its value may have been changed in place."""

    def __init__(self, contents: dict[Any, Any]) -> None:
        self.contents = contents
        self.used: dict[Any, None] = {}

    def __getitem__(self, key: Any) -> Any:
        value = self.contents[key]
        self.used[key] = None
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key], self.used[key] = value, None

    def __delitem__(self, key: Any) -> None:
        del self.contents[key]
        self.used[key] = None

    def __contains__(self, key: object) -> bool:
        return key in self.contents

    def __iter__(self) -> Iterator[Any]:
        return iter(self.contents)

    def __len__(self) -> int:
        return len(self.contents)


class Actor:
    """One actor, for the length of one call to `act`."""

    def __init__(
        self, number: int, version: int, psi: dict[str, float], buffer: dict[Any, Any], cache: dict[Any, Any]
    ) -> None:
        self.number = number
        self.version = version  # the steps that the learner had made when it published these weights
        self.psi = psi  # the chance of each category
        self.buffer = Buffer(buffer)  # this actor's own
        self.cache: ChainMap[Any, Any] = ChainMap({}, cache)  # what is assigned here reaches every actor
        self.logged: list[tuple[str, float]] = []

    def log(self, **values: Any) -> None:
        """Each is recorded as a mean, under `train/NAME`."""
        self.logged += [(name, float(value)) for name, value in values.items()]
