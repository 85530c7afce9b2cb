"""What a trainable's `act` is given besides the model and a batch."""

import pickle
from collections.abc import Iterator, MutableMapping
from typing import Any

_THE_LEARNERS_OWN = {"loss", "lr", "lag", "queue_depth", "server_batch", "experiences_per_second"}


class Buffer(MutableMapping[Any, Any]):
    """Notes each key that is used, since its value may have been changed in place."""

    def __init__(self, contents: dict[Any, Any]) -> None:
        self.contents = contents
        self.used: dict[Any, None] = {}
        self.moved: set[Any] = set()  # added or removed, which a copy has to follow to keep the same order

    def __getitem__(self, key: Any) -> Any:
        value = self.contents[key]
        self.used[key] = None
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self.contents:
            self.moved.add(key)
        self.contents[key], self.used[key] = value, None

    def __delitem__(self, key: Any) -> None:
        del self.contents[key]
        self.used.pop(key, None)
        self.moved.add(key)

    def __contains__(self, key: object) -> bool:
        return key in self.contents

    def __iter__(self) -> Iterator[Any]:
        return iter(self.contents)

    def __len__(self) -> int:
        return len(self.contents)


class Cache(MutableMapping[Any, Any]):
    """Hands out copies, so that a change reaches every actor, this one too, only by way of the learner."""

    def __init__(self, shared: dict[Any, Any]) -> None:
        self.shared = shared
        self.own: dict[Any, Any] = {}
        self.as_read: dict[Any, bytes] = {}

    def writes(self) -> dict[Any, Any]:
        now = {key: pickle.dumps(value) for key, value in self.own.items()}
        return {key: pickle.loads(value) for key, value in now.items() if value != self.as_read.get(key)}

    def __getitem__(self, key: Any) -> Any:
        if key not in self.own:
            self.own[key] = pickle.loads(pickle.dumps(self.shared[key]))
            self.as_read[key] = pickle.dumps(self.own[key])
        return self.own[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.own[key] = value
        self.as_read.pop(key, None)

    def __delitem__(self, key: Any) -> None:
        raise TypeError("A key can't be removed from the shared cache. Assign None to it.")

    def __contains__(self, key: object) -> bool:
        return key in self.own or key in self.shared

    def __iter__(self) -> Iterator[Any]:
        return iter(self.shared | self.own)

    def __len__(self) -> int:
        return len(self.shared) + sum(key not in self.shared for key in self.own)


class Actor:
    """One actor, for the length of one call to `act`."""

    def __init__(
        self, number: int, version: int, psi: dict[str, float], buffer: dict[Any, Any], cache: dict[Any, Any]
    ) -> None:
        self.number = number
        self.version = version  # the steps that the learner had made when it published these weights
        self.psi = psi  # the chance of each category
        self.buffer = Buffer(buffer)
        self.cache = Cache(cache)
        self.logged: list[tuple[str, float]] = []

    def log(self, **values: Any) -> None:
        """Each is recorded as a mean, under `train/NAME`."""
        if taken := _THE_LEARNERS_OWN & values.keys():
            raise ValueError(f"train/{taken.pop()} is the learner's. Log this under another name.")
        self.logged += [(name, float(value)) for name, value in values.items()]
