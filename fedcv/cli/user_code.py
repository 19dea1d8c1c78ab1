"""Letting YAML name classes from files in the working folder."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "callbacks"


@contextmanager
def working_folder_imports() -> Iterator[None]:
    """Put the working folder last on the import path, where its files cannot shadow a library."""
    folder, path = Path.cwd(), list(sys.path)
    sys.path.append(str(folder))
    package = _shipped_package()
    contents, locations = dict(vars(package)), list(package.__path__)
    try:
        _merge_users_callbacks(package, folder)
        yield
    finally:
        sys.path[:] = path
        vars(package).pop("__getattr__", None)
        vars(package).update(contents, __path__=locations)


def _shipped_package() -> ModuleType:
    """The algorithms that lie beside fedcv, found by place, since a user's callbacks.py may come first by name."""
    spec = PathFinder.find_spec(_PACKAGE, [str(Path(__file__).parents[2])])
    assert spec is not None and spec.loader is not None
    if getattr(sys.modules.get(_PACKAGE), "__file__", None) != spec.origin:
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACKAGE])
    return sys.modules[_PACKAGE]


def _merge_users_callbacks(package: ModuleType, folder: Path) -> None:
    """Make ``callbacks.Name`` also reach a user's callbacks.py or callbacks/, which runs only if YAML names it."""
    own = folder / _PACKAGE
    if own.resolve() == Path(package.__path__[0]).resolve():
        return
    if own.is_dir():
        package.__path__ = [*package.__path__, str(own)]
    source = next((file for file in (own / "__init__.py", own.with_suffix(".py")) if file.is_file()), None)
    if source is None:
        return
    try:
        statements = ast.parse(source.read_bytes()).body
    except (SyntaxError, ValueError):
        statements = []  # reported if the file is ever needed
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            vars(package).pop(statement.name, None)  # the user's class wins over ours of the same name

    @cache
    def users() -> dict[str, Any]:
        namespace: dict[str, Any] = {"__name__": _PACKAGE, "__package__": _PACKAGE, "__file__": str(source)}
        exec(compile(source.read_bytes(), source, "exec"), namespace)
        return namespace

    def look_up(name: str) -> Any:
        if name.startswith("_") or name not in users():
            raise AttributeError(f"Neither fedcv's callbacks nor {source} has {name}")
        return users()[name]

    vars(package)["__getattr__"] = look_up
