"""Loads a package's public names on first use, so that the command line starts without importing torch."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def make_lazy_getattr(package: str, module_of: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a package's `__getattr__`, given the submodule that defines each name."""

    def load(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_of[name]}"), name)

    return load
