"""Keeps torchmetrics from importing transformers, which takes most of a second and serves only its text metrics."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def defer_transformers_in_torchmetrics() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("torchmetrics.functional.text.bert", "torchmetrics.text.bert") or "transformers" in sys.modules:
            return None
        if (spec := PathFinder.find_spec(name, path)) and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules["transformers"] = stand_in = ModuleType("transformers")
        vars(stand_in).update({name: _DeferredClass(name) for name in ("AutoModel", "AutoTokenizer")})
        try:
            super().exec_module(module)
        finally:
            sys.modules.pop("transformers", None)


class _DeferredClass:
    def __init__(self, name: str) -> None:
        self.name = name

    def from_pretrained(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(importlib.import_module("transformers"), self.name).from_pretrained(*arguments, **keywords)
