"""Packages whose public names are imported on first use, because most of them need PyTorch."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def on_first_use(
    package: dict[str, Any], homes: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """``__getattr__`` and ``__dir__`` for a package with these globals. ``homes`` has each module's public names."""
    own = package["__name__"]

    def find(name: str) -> Any:
        for home, names in homes.items():
            if name in names.split():
                return package.setdefault(name, getattr(import_module(f"{own}.{home}"), name))
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{own}.{name}"):
            return import_module(f"{own}.{name}")
        raise AttributeError(f"module {own!r} has no attribute {name!r}")

    return find, lambda: sorted({*package, *package["__all__"]})
