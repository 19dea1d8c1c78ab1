"""The options of the commands that train, read from the classes' source, since importing them takes seconds."""

import argparse
import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import docstring_parser

from fedcv.cli import options
from fedcv.cli.options.sites import HUB_FOLDER

_ROOT = Path(__file__).parents[2]
TRAINER = {"fedcv.Trainer": ["fedcv/run/trainer.py"]}
CHOICES = {
    "data": {
        "fedcv.video.ClipDataModule": ["fedcv/video/data/clips.py"],
        "fedclust.MultiViewDataModule": ["fedclust/data/module.py"],
    },
    "model": {
        "fedcv.video.ActionClient": ["fedcv/video/models/action.py", "fedcv/video/models/client.py"],
        "fedclust.CCAClient": ["fedclust/cca.py"],
    },
}
"""The classes that the help describes, each with its file and those of the bases that take its other options."""


def parser(command: str) -> argparse.ArgumentParser:
    """Only for its help, and for the names of its options."""
    text = options.TRAINING_COMMANDS[command]
    parser = argparse.ArgumentParser(f"fedcv {command}", conflict_handler="resolve", **text)  # type: ignore[arg-type]
    if command == "submit":
        parser.add_argument("folder", help=HUB_FOLDER)
    parser.add_argument("-c", "--config", help=options.config_help())
    parser.add_argument("--print_config", action="store_true", help="Print the result of all configs and options.")
    parser.add_argument("--seed_everything", metavar="SEED", help="By default 0. With true, a random one.")
    if command in ("fit", "test"):
        parser.add_argument("--ckpt_path", help="last, a run's folder, or a checkpoint's folder.")
    for name, how in options.OWN_OPTIONS[command].items():
        default = f" (default: {how['default']})" if "default" in how else ""
        parser.add_argument(f"--{name}", action=how.get("action", "store"), help=how["help"] + default)
    for key in CHOICES:
        hint = f"The class of the {key}, which a config usually chooses. --{key}.help CLASS lists its options."
        parser.add_argument(f"--{key}", metavar="CLASS", help=hint)
    for key, classes in ({"trainer": TRAINER} | (CHOICES if command == "fit" else {})).items():
        for name, files in classes.items():
            group = parser.add_argument_group("The trainer" if key == "trainer" else f"With --{key} {name}")
            for option, about in described(name, files).items():
                # Groups may share an option's name, which a parser would allow only once.
                flags = [f"--{key}.{option}"]
                action = argparse.Action(flags, option, help=about.replace("%", "%%"), metavar="X")
                group._group_actions.append(action)
                parser._option_string_actions[flags[0]] = action
    return parser


def described(name: str, files: list[str]) -> dict[str, str]:
    """Each option of a class, with its docstring's words on it, its type and its default."""
    found: dict[str, str] = {}
    wanted = {name.rpartition(".")[2]}
    for file in files:
        node = next(node for node in _classes(_ROOT / file) if node.name in wanted)
        wanted = {ast.unparse(base) for base in node.bases}
        about = {p.arg_name: p.description for p in docstring_parser.parse(ast.get_docstring(node) or "").params}
        for argument, default in _parameters(node):
            kind = re.sub(r"Literal\[(.*?)\]", r"\1", ast.unparse(argument.annotation or ast.Constant("any")))
            facts = f"({kind}" + (f"; default: {ast.unparse(default)})" if default else ")")
            found[argument.arg] = f"{about.get(argument.arg) or ''} {facts.replace('None', 'null')}"
    if name in TRAINER:
        del found["seed"]  # seed_everything sets it
        found["callbacks"] += " --trainer.callbacks+ adds one, and --trainer.callbacks.help CLASS lists its options."
    return found


def option_names(command: str) -> dict[str, str]:
    """Every shipped option's whole name, by its last part."""
    files = sorted((_ROOT / "callbacks").rglob("*.py"))
    arguments = [argument.arg for file in files for node in _classes(file) for argument, _ in _parameters(node)]
    flags = [flag[2:] for name in ("fit", command) for flag in parser(name)._option_string_actions if flag[1] == "-"]
    whole = [*(f"trainer.callbacks.{argument}" for argument in arguments), *reversed(flags)]
    return {name.rpartition(".")[2]: name for name in whole}


@cache
def _classes(file: Path) -> list[ast.ClassDef]:
    return [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)]


def _parameters(node: ast.ClassDef) -> Iterator[tuple[ast.arg, ast.expr | None]]:
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and method.name == "__init__":
            given = method.args
            defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults]
            yield from zip(given.args[1:], defaults[1:], strict=True)
            yield from zip(given.kwonlyargs, given.kw_defaults, strict=True)
