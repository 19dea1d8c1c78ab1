"""A study's YAML, and the runs and tables that it asks for."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from fedcv.engine.seeds import derive_seed
from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.storage.files import read_json, write_text

FORMAT_VERSION = 1
STUDY_FILE = "study.json"
ROOT = "{root}"
_KEYS = ("title", "options", "methods", "grid", "folds", "seeds", "scores", "baseline", "references", "tables")
_MOST_RUNS = 100_000


@dataclass(frozen=True)
class Case:
    """One run. Cases of different rows with the same ``repeat``, a fold and a seed, are compared in pairs."""

    row: str
    repeat: str
    folder: str
    arguments: list[str]


@dataclass(frozen=True)
class Comparison:
    """Rows that share a table. ``references``, such as training on pooled data, are shown but not ranked."""

    title: str
    rows: list[str]
    baseline: str | None = None
    references: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Design:
    """``outdated`` has the folders of the runs that were made with earlier versions of the shipped configs."""

    title: str
    cases: list[Case]
    comparisons: list[Comparison]
    scores: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)

    def recipe_note(self, rows: Container[str] | None = None) -> str:
        """What a reader of these rows must know if any of their runs is outdated."""
        cases = [case for case in self.cases if rows is None or case.row in rows]
        outdated = set(self.outdated)
        old = Counter(case.row for case in cases if case.folder in outdated)
        if not old:
            return ""
        counts = Counter(case.row for case in cases)
        which = ", ".join(f"{row} ({count} of {counts[row]})" for row, count in old.items())
        if old == counts:
            return "All these runs were made with earlier versions of fedcv's configs."
        return f"Some runs were made with earlier versions of fedcv's configs, so the recipes differ: {which}."

    def save(self, folder: Path) -> None:
        write_text(folder / STUDY_FILE, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Design":
        saved = read_json(folder / STUDY_FILE, FORMAT_VERSION)
        cases, comparisons = [Case(**c) for c in saved["cases"]], [Comparison(**c) for c in saved["comparisons"]]
        return cls(saved["title"], cases, comparisons, saved["scores"], saved.get("outdated", []))


def design_study(name: str, content: dict[str, Any], extra: list[str], root: str | None) -> Design:
    """A run's arguments are the study's options, then its grid cell's, its method's, its fold's, and ``extra``."""
    _known(content, _KEYS, "key")
    common = _words(content.get("options"), "options")
    methods, folds = (_named(content.get(key), key) for key in ("methods", "folds"))
    grid = _mapping(content.get("grid"), "grid")
    axes = [_axis(str(option), values) for option, values in grid.items()]
    seeds = _list(content.get("seeds", [0]))
    require(all(type(seed) is int and seed >= 0 for seed in seeds), f"seeds must be whole numbers, not {seeds}.")
    require(seeds and len(set(seeds)) == len(seeds), f"seeds must list each seed once, not {seeds}.")
    count = prod(map(len, (methods, folds, seeds, *axes)))
    require(count <= _MOST_RUNS, f"it asks for {count:,} runs, and the limit is {_MOST_RUNS:,}.")
    cells = {
        _label(*(label for label, _ in choice)): [word for _, words in choice for word in words]
        for choice in product(*(axis.items() for axis in axes))
    }

    cases = []
    for seed, fold, cell, method in product(seeds, folds, cells, methods):  # every row gets a first result early
        words = [*common, *cells[cell], *methods[method], *folds[fold], *extra, "--seed_everything", str(seed)]
        require(root or not any(ROOT in word for word in words), f"it uses {ROOT}: give the data's folder with --root.")
        row, repeat = _label(method, cell) or name, _label(fold, f"seed {seed}")
        arguments = [word.replace(ROOT, root or "") for word in words]
        cases.append(Case(row, repeat, f"{_slug(row)}/{_slug(repeat)}", arguments))
    scores = list(map(str, _list(content.get("scores"))))
    title = str(content.get("title") or name)
    return Design(title, cases, _comparisons(content, name, list(methods), list(cells)), scores)


def _comparisons(content: dict[str, Any], name: str, methods: list[str], cells: list[str]) -> list[Comparison]:
    """Methods are compared within each cell of the grid. Without several methods, the cells are compared."""
    choices = methods if len(methods) > 1 or len(cells) == 1 else cells
    references = _known(_list(content.get("references")), choices, "reference")
    found = []
    for title, table in (_mapping(content.get("tables"), "tables") or {"": {}}).items():
        table = _mapping(table, f"tables: {title}")
        _known(table, ("methods", "baseline"), f"key in table {title}")
        chosen = _known(_list(table.get("methods", choices)), choices, "method")
        baseline = _known(_list(table.get("baseline", content.get("baseline"))), chosen, "baseline")
        require(len(baseline) < 2, f"a table has one baseline, not {listing(baseline)}.")
        for cell in cells if choices is methods else [""]:
            rows = {c: (_label(c, cell) if choices is methods else _label(methods[0], c)) or name for c in choices}
            named = [[rows[choice] for choice in part] for part in (chosen, baseline, references)]
            found.append(Comparison(_label(str(title), cell), named[0], next(iter(named[1]), None), named[2]))
    return found


def _axis(option: str, values: Any) -> dict[str, list[str]]:
    """An option with a list of values, or any name with named sets of options."""
    if isinstance(values, dict):
        return _named(values, f"grid: {option}")
    texts = [value if isinstance(value, str) else json.dumps(value) for value in _list(values)]
    require(texts and len(set(texts)) == len(texts), f"grid: {option} must list each value once.")
    option = option.removeprefix("--")
    return {f"{option}={text}": [f"--{option}={text}"] for text in texts}


def _named(value: Any, key: str) -> dict[str, list[str]]:
    """Sets of options by name. In a list, a bare word is a method's overlay, or else a config."""
    if isinstance(value, list):
        require(len(set(map(str, value))) == len(value), f"{key} lists something twice.")
        prefix = {str(item): "" if re.search(r"[/\\.]", str(item)) or key != "methods" else "method/" for item in value}
        value = {item: item if item.startswith("-") else ["--config", start + item] for item, start in prefix.items()}
    return {str(name): _words(words, f"{key}: {name}") for name, words in _mapping(value, key).items()} or {"": []}


def _words(value: Any, key: str) -> list[str]:
    """Options as on a command line, as a list of its words, or as a mapping from option to value."""
    if isinstance(value, dict):
        pairs = [
            (name, item) for name, given in value.items() for item in (_list(given) if name == "config" else [given])
        ]
        return [f"--{name}={item if isinstance(item, str) else json.dumps(item)}" for name, item in pairs]
    if not isinstance(value, list):
        lexer = shlex.shlex("" if value is None else str(value), posix=True)
        lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # a backslash is part of a path
        lexer.whitespace += "\xa0"
        try:
            value = list(lexer)
        except ValueError as error:
            raise FedCVError(f"{key} has a quote that is never closed.") from error
    words = list(map(str, value))
    require(
        not words or words[0].startswith("-"),
        f"{key} must be options of fedcv fit, such as --config {words[:1] and words[0]}.",
    )
    return words


def _mapping(value: Any, key: str) -> dict[Any, Any]:
    require(value is None or isinstance(value, dict), f"{key} must have names, each with a colon after it.")
    return value or {}


def _list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _known(given: Any, known: Any, kind: str) -> list[str]:
    for name in (names := list(map(str, given))):
        require(name in known, f"there is no {kind} {name}.{suggestion(name, known)} There are {listing(known)}.")
    return names


def _label(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _slug(name: str) -> str:
    """A folder's name on any system, which no other name shares."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    return f"{plain}-{derive_seed(name) % 16**6:06x}".lstrip("-") if not re.fullmatch(r"seed \d+", name) else plain
