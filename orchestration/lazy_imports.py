"""Keeps torchmetrics from importing transformers and torchvision, which take seconds and serve only a few metrics."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_TORCHVISION_MODELS = {"torchvision.models": ["resnet50", "vgg16", "VGG16_Weights"]}
_TRANSFORMERS = {"transformers": ["AutoModel", "AutoTokenizer"]}
# For each module of torchmetrics, the names that it imports from each slow module.
_SLOW_IMPORTS = {
    "torchmetrics.functional.text.bert": _TRANSFORMERS,
    "torchmetrics.text.bert": _TRANSFORMERS,
    "torchmetrics.functional.image.arniqa": {"torchvision": ["transforms"], **_TORCHVISION_MODELS},
    "torchmetrics.functional.image.dists": {"torchvision": [], **_TORCHVISION_MODELS},
}


def defer_slow_imports_in_torchmetrics() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = next(iter(_SLOW_IMPORTS.get(name, ())), None)
        if not package or package in sys.modules or not importlib.util.find_spec(package):
            return None
        if (spec := PathFinder.find_spec(name, path)) and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        for slow, names in _SLOW_IMPORTS[self.name].items():
            sys.modules[slow] = stand_in = ModuleType(slow)
            vars(stand_in).update({name: _Deferred(slow, name) for name in names})
        try:
            super().exec_module(module)
        finally:
            for slow in _SLOW_IMPORTS[self.name]:
                sys.modules.pop(slow, None)


class _Deferred:
    """Imports what it stands for when it is used."""

    def __init__(self, module: str, name: str) -> None:
        self._real = lambda: getattr(importlib.import_module(module), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._real()(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that look through every module ask for these
            raise AttributeError(name)
        return getattr(self._real(), name)
