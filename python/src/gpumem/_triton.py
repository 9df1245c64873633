"""Making Triton use gpumem's GSan allocator in place of the one that it would compile."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import gsan_allocator
from ._native import library_path

SETTING = "GPUMEM_TRITON"
TRITON_MODULE = "triton.experimental.gsan._allocator"


@functools.cache
def load_replacement() -> ModuleType:
    """Stands in for Triton's `_load_gsan_module`. PyTorch opens the result's `__file__`."""
    gsan_allocator.select_triton(importlib.import_module("triton").__version__)
    module = ModuleType("gsan_allocator")
    vars(module).update({name: getattr(gsan_allocator, name) for name in gsan_allocator.__all__})
    module.__file__ = str(library_path())
    return module


def replace_loader(module: Any) -> None:
    loader = module._load_gsan_module
    if loader is load_replacement:
        return
    if hasattr(loader, "cache_info") and loader.cache_info().currsize > 0:
        raise RuntimeError(
            "Triton is already using its own GSan allocator: "
            f"call gpumem.use_in_triton() earlier, or set {SETTING}=1"
        )
    module._load_gsan_module = load_replacement


def use_in_triton() -> None:
    """Makes Triton use gpumem's GSan allocator in this process. Call it before GSan's first use.

    Raises RuntimeError for a Triton whose layout is unknown.
    """
    load_replacement()
    replace_loader(importlib.import_module(TRITON_MODULE))


class ImportHook:
    """Replaces the loader when Triton's module is imported, and costs other imports one test."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != TRITON_MODULE:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, ImportHook))
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = ReplacingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class ReplacingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        replace_loader(module)


def obey_setting() -> None:
    """Run by gpumem-triton.pth as Python starts, if the setting is not empty."""
    value = os.environ.get(SETTING, "").strip().strip("'\" ").lower()
    if any(isinstance(finder, ImportHook) for finder in sys.meta_path):
        return
    if value in ("1", "on", "true", "yes"):
        sys.meta_path.insert(0, ImportHook())
    elif value not in ("", "0", "off", "false", "no"):
        print(f"gpumem warning: {SETTING} must be on or off, not {value!r}", file=sys.stderr)
