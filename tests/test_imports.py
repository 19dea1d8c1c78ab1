"""Imports run one way, and callbacks use only public names."""

import ast
import importlib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from fedcv import Trainer
from tests.releases.record import PACKAGES

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("fedcv", "fedclust", "callbacks")
    for path in (ROOT / package).rglob("*.py")
}
ENGINE = ["engine", "engine.server", "engine.client", "engine.stacked", "engine.processes"]
FOLDERS = ["storage", "data", *ENGINE, "privacy", "run", "deploy", "video.io", "video", "study", "report", "cli"]
LAYERS = [*(f"fedcv.{folder}" for folder in FOLDERS), "fedclust", "callbacks"]
HOOKS_ARGUMENTS = {"fedcv.engine.server.interface", "fedcv.engine.client.interface"}


def imported(module):
    """Each of our modules that it imports, anywhere in the file, with the name that it takes from there."""
    tree = ast.parse(FILES[module].read_text(encoding="utf-8"))
    if module.startswith("fedclust"):  # a client's helpers may name its type
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            if node.module.partition(".")[0] in FILES:
                for alias in node.names:
                    whole = f"{node.module}.{alias.name}"
                    yield (whole, None) if whole in FILES else (node.module, alias.name)


def layer(module):
    return max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len, default=None)


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: {other for other, _ in imported(module)} for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) == set(FILES)


def test_a_folder_imports_only_from_those_before_it():
    backwards = [
        (module, other)
        for module in filter(layer, FILES)
        for other, _ in imported(module)
        if layer(other) and LAYERS.index(layer(other)) > LAYERS.index(layer(module))
    ]
    assert sorted(backwards) == [("fedcv.engine.callback", other) for other in sorted(HOOKS_ARGUMENTS)]


def test_the_server_and_the_client_know_nothing_of_each_other():
    sides = {"fedcv.engine.server", "fedcv.engine.client"}
    for module in (module for module in FILES if layer(module) in sides):
        assert {layer(other) for other, _ in imported(module)} & sides <= {layer(module)}, module


def test_the_command_uses_nothing_private_of_the_trainers():
    private = {name for name in dir(Trainer()) if name.startswith("_") and not name.endswith("__")}
    for module in (module for module in FILES if layer(module) in ("fedcv.cli", "fedcv.deploy")):
        nodes = ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8")))
        used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) != "self"}
        assert not used & private, module


@pytest.mark.parametrize("module", [module for module in FILES if module.startswith("callbacks.")])
def test_a_shipped_callback_imports_only_public_names(module):
    for other, name in imported(module):
        if other.startswith("callbacks.") and other not in PACKAGES:  # a callback may be named by its file
            other = other.rpartition(".")[0]
        assert other in PACKAGES and (name is None or name in importlib.import_module(other).__all__), (other, name)
