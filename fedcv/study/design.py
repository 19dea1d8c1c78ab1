"""From a study's YAML to the runs and tables that it asks for."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from math import inf, prod
from typing import Any

from fedcv.errors import FedCVError, listing, require
from fedcv.study import tuning
from fedcv.study.cases import Case, Comparison, Design, Trial
from fedcv.study.options import Inspector, chooses_classes, flags, is_for_a_callback, overrides, plain_name
from fedcv.study.words import (
    as_flags,
    as_list,
    as_mapping,
    as_text,
    as_words,
    bare_options,
    known_names,
    label,
    named,
    named_options,
    slug,
)

ROOT = "{root}"
_KEYS = ("title", "options", "methods", "grid", "tune", "folds", "seeds", "scores", "baseline", "references", "tables")
_MOST_RUNS = 100_000


@dataclass(frozen=True)
class _Point:
    """A value on an axis of a grid. ``is_option`` says that the axis is one option, and not named sets of them."""

    axis: str
    value: Any
    label: str
    words: list[str]
    is_option: bool


@dataclass(frozen=True)
class _Method:
    words: list[str]
    grid: list[list[_Point]] = field(default_factory=list)
    space: tuning.Space = field(default_factory=dict)


@dataclass(frozen=True)
class _Row:
    """``first`` are its words before a fold's, and ``last`` those at the very end, which nothing can override."""

    method: str
    first: list[str]
    last: list[str]
    settings: dict[str, Any]
    space: tuning.Space


def design_study(
    name: str, content: dict[str, Any], extra: list[str], root: str | None, inspector: Inspector | None = None
) -> Design:
    """Without an ``inspector``, every method is taken to have every option."""
    known_names(content, _KEYS, "key")
    folds, seeds = named_options(content.get("folds"), "folds"), _seeds(content.get("seeds", [0]), "seeds")
    methods = {key: _method(key, entry) for key, entry in named(content.get("methods"), "methods").items()}
    grid, tune = _grid(content.get("grid"), "grid"), as_mapping(content.get("tune"), "tune")
    known_names(tune, ("trials", "score", "over", "options", "folds", "seeds"), "key in tune")
    _limit(prod(map(len, (folds, seeds, *grid))) * sum(prod(map(len, each.grid)) for each in methods.values()))
    maker = _Maker(name, as_words(content.get("options"), "options"), folds, extra, root, inspector)
    shared = tuning.read_space(tune.get("over"), "tune: over")
    cells = {
        label(*(point.label for point in cell)): {
            key: maker.add(key, each, cell, shared) for key, each in methods.items()
        }
        for cell in product(*grid)
    }
    maker.refuse_unknown()
    # Every row gets a first result early.
    cases = [maker.case(row, fold, seed) for seed, fold, row in product(seeds, folds, maker.rows)]
    trials = list(_trials(maker, tune, seeds))
    require(
        trials or "tune" not in content, "tune has nothing to try. List options under its over, or a method's tune."
    )
    tuned_on = list(map(str, as_list(tune.get("score"))))
    for score in tuned_on:
        require(score.startswith("val/"), f"tune: score must start with val/. {score} would choose by test data.")
    scores, title = list(map(str, as_list(content.get("scores")))), str(content.get("title") or name)
    return Design(title, cases, _comparisons(content, cells), scores, [], trials, tuned_on)


class _Maker:
    """Gathers the rows, and makes their runs."""

    def __init__(
        self,
        name: str,
        common: list[str],
        folds: dict[str, list[str]],
        extra: list[str],
        root: str | None,
        inspector: Inspector | None,
    ) -> None:
        self._name, self._common, self.folds, self._extra = name, common, folds, extra
        self._root, self._inspector = root, inspector
        self._later = [word for words in (*folds.values(), extra) for word in words]
        self._answers: dict[tuple[str, ...], bool] = {}
        self._lacking: dict[str, list[list[str]]] = defaultdict(list)
        self._found: set[str] = set()
        self.rows: dict[str, _Row] = {}

    def add(self, key: str, method: _Method, cell: tuple[_Point, ...], shared: tuning.Space) -> list[str]:
        """The names of a method's rows in a cell. Cells share a row if they differ in options that it does not have."""
        names, pinned = [], dict(flags(method.words))
        for own in product(*method.grid):
            classes = [word for point in cell if chooses_classes(point.words) for word in point.words]
            own_words = [
                *method.words,
                *(word for point in own if chooses_classes(point.words) for word in point.words),
            ]
            whole = [*self._common, *classes, *own_words, *next(iter(self.folds.values())), *self._extra]
            points = [
                p for p in cell if not p.is_option or (self._has(whole, *p.words) and plain_name(p.axis) not in pinned)
            ]
            for word in (*(p.words[0] for p in own if p.is_option), *_samples(method.space)):
                if not self._has(whole, word):
                    raise FedCVError(self._no_such(f"{key} has no", next(flags([word]))[0], [whole]))
            space = {o: v for (o, v), w in zip(shared.items(), _samples(shared), strict=True) if self._has(whole, w)}
            space = {option: values for option, values in space.items() if plain_name(option) not in pinned}
            idle = self._idle(
                [*whole, *(word for point in (*points, *own) for word in point.words)], space | method.space
            )
            for option in idle.keys() & method.space.keys():
                raise FedCVError(f"{key} tunes {option}, which has no effect: {idle[option]}.")
            space = {option: values for option, values in space.items() if option not in idle} | method.space
            varied = [plain_name(point.axis) for point in (*points, *own) if point.is_option]
            for option in [*varied, *map(plain_name, space)]:
                once = [*varied, *map(plain_name, space)].count(option) == 1 or option == "config"
                require(once, f"{key} has {option} in more than one grid or tune.")
                set_later = option != "config" and option in dict(flags(self._later))
                require(not set_later, f"it varies {option}, which a fold or the command sets for every run.")
            late = [p for p in points if self._must_follow(p, [*self._common, *classes], own_words)]
            late += [point for point in own if not chooses_classes(point.words)]
            first = [*self._common, *(word for p in points if p not in late for word in p.words), *own_words]
            names.append(label(key, *(point.label for point in (*own, *points))) or self._name)
            settings = {point.axis: point.value for point in (*own, *points)}
            self.rows[names[-1]] = _Row(key or self._name, first, [w for p in late for w in p.words], settings, space)
        return names

    def case(self, name: str, fold: str, seed: int, trial: dict[str, Any] | None = None, *more: str) -> Case:
        row, repeat = self.rows[name], label(fold, f"seed {seed}")
        words = [*row.first, *self.folds[fold], *self._extra, *more, *row.last, *as_flags(trial or {})]
        needs_root = any(ROOT in word for word in words)
        require(self._root or not needs_root, f"it uses {ROOT}: give the data's folder with --root.")
        arguments = [*(word.replace(ROOT, self._root or "") for word in words), "--seed_everything", str(seed)]
        folders = [slug(name), slug(repeat)]
        if trial:
            folders = ["tuning", folders[0], slug(" ".join(as_flags(trial))), folders[1]]
        return Case(name, repeat, "/".join(folders), arguments, row.method, row.settings | (trial or {}))

    def refuse_unknown(self) -> None:
        for option in self._lacking.keys() - self._found:
            raise FedCVError(self._no_such("no method has the", option, self._lacking[option]))

    def _has(self, words: list[str], word: str) -> bool:
        ((option, value),) = flags([word])
        if (key := (*words, option)) not in self._answers:
            given = [each.replace(ROOT, self._root or "") for each in words]
            asks = self._inspector and not chooses_classes([word])
            self._answers[key] = self._inspector.has(given, option, value) if self._inspector and asks else True
            self._found |= {option} if self._answers[key] else set()
            self._lacking[option] += [] if self._answers[key] else [words]
        return self._answers[key]

    def _idle(self, words: list[str], space: tuning.Space) -> dict[str, str]:
        """The options of a space that a run does not read, whichever backbone or the like is tried, and why."""
        if not self._inspector or not space:
            return {}
        words = [word.replace(ROOT, self._root or "") for word in words]
        choices = [{o: v} for o, values in space.items() for v in as_list(values) if isinstance(v, str | bool)]
        first, *others = (self._inspector.unused([*words, *as_flags(choice)]) for choice in choices or [{}])
        reasons = {name: reason for name, reason in first.items() if all(name in other for other in others)}
        names = {option: ".".join(plain_name(option).split(".")[:2]) for option in space}
        return {option: reasons[name] for option, name in names.items() if name in reasons}

    def _must_follow(self, point: _Point, before: list[str], method: list[str]) -> bool:
        """A cell's words come before the method's wherever they take effect there, as finished runs have them."""
        if chooses_classes(point.words):
            return False
        for option, value in flags(point.words):
            early = is_for_a_callback(option) and self._inspector and self._inspector.has(before, option, value)
            if not early and (is_for_a_callback(option) or overrides([*method, *self._later], option)):
                return True
        return False

    def _no_such(self, start: str, option: str, runs: list[list[str]]) -> str:
        known = sorted({name for words in runs for name in self._inspector.names(words)}) if self._inspector else []
        ends = {name: name.rpartition(".")[2] for name in known}
        near = difflib.get_close_matches(option.rpartition(".")[2], set(ends.values()), cutoff=0.5)
        nearest = [name for end in near for name in known if ends[name] == end]
        nearest = nearest or difflib.get_close_matches(option, known, cutoff=0)
        return f"{start} option {option}. The nearest are {listing(nearest)}."


def _trials(maker: _Maker, tune: dict[str, Any], seeds: list[int]) -> Iterator[Trial]:
    spaces = {name: row.space for name, row in maker.rows.items() if row.space}
    fewest = min(map(tuning.size_of, spaces.values()), default=inf)
    count = tune.get("trials", tuning.USUAL_TRIALS if fewest == inf else fewest)
    require(type(count) is int and count > 0, f"tune: trials must be a whole number above 0, not {count}.")
    folds = known_names(as_list(tune.get("folds", list(maker.folds)[:1])), maker.folds, "fold")
    repeats = list(product(folds, _seeds(tune.get("seeds", seeds[:1]), "tune: seeds")))
    require(repeats, "tune: folds must name a fold.")
    _limit(count * len(spaces) * len(repeats))
    more, drawn = as_words(tune.get("options"), "tune: options"), []
    for name, space in spaces.items():
        try:
            drawn.append(tuning.draw_settings(space, count))
        except FedCVError as error:
            raise FedCVError(f"for {name}, {error}") from None
    for settings in zip(*drawn, strict=True):
        for name, trial in zip(spaces, settings, strict=True):
            yield Trial(name, trial, [maker.case(name, fold, seed, trial, *more) for fold, seed in repeats])


def _comparisons(content: dict[str, Any], cells: dict[str, dict[str, list[str]]]) -> list[Comparison]:
    """Methods are compared within each cell of the grid. Without several methods, the cells are compared."""
    methods = next(iter(cells.values()))
    if len(methods) == 1 and len(cells) > 1:
        cells = {"": {cell: rows for cell, held in cells.items() for rows in held.values()}}
    found = []
    for title, table in (as_mapping(content.get("tables"), "tables") or {"": {}}).items():
        table = as_mapping(table, f"tables: {title}")
        known_names(table, ("methods", "baseline"), f"key in table {title}")
        for cell, choices in cells.items():
            chosen = known_names(as_list(table.get("methods", list(choices))), choices, "method")
            rows = list(dict.fromkeys(row for choice in chosen for row in choices[choice]))
            offered = {choice: choices[choice] for choice in chosen}
            for several in (held for held in list(offered.values()) if len(held) > 1):
                offered |= {row.removesuffix(f", {cell}"): [row] for row in several}
            given = known_names(as_list(table.get("baseline", content.get("baseline"))), offered, "baseline")
            baseline = [row for choice in given for row in offered[choice]]
            require(len(baseline) < 2, f"a table has one baseline, not {listing(baseline)}.")
            shown = known_names(as_list(content.get("references")), choices, "reference")
            references = [row for choice in shown for row in choices[choice]]
            found.append(Comparison(label(str(title), cell), rows, next(iter(baseline), None), references))
    return found


def _method(name: str, entry: Any) -> _Method:
    """Its options; and in a mapping also its own ``grid`` and ``tune``. With only those, its name is its overlay."""
    key = f"methods: {name}"
    if not isinstance(entry, dict) or not entry.keys() & {"options", "grid", "tune"}:
        return _Method(as_words(entry, key))
    others = {option: value for option, value in entry.items() if option not in ("options", "grid", "tune")}
    words = [*as_words(entry.get("options"), key), *as_words(others, key)]
    words = words if "options" in entry or "config" in entry else [*bare_options(name, "methods"), *words]
    return _Method(
        words, _grid(entry.get("grid"), f"{key}: grid"), tuning.read_space(entry.get("tune"), f"{key}: tune")
    )


def _grid(content: Any, key: str) -> list[list[_Point]]:
    """An axis is an option with a list of values, or any name with named sets of options."""
    axes = []
    for given, values in as_mapping(content, key).items():
        axis = str(given).removeprefix("--")
        if isinstance(values, dict):
            sets = named_options(values, f"{key}: {axis}")
            axes.append([_Point(axis, name, name, words, False) for name, words in sets.items()])
            continue
        points = {as_text(value): value for value in as_list(values)}
        require(points and len(points) == len(as_list(values)), f"{key}: {axis} must list each value once.")
        require(axis != "seed_everything", f"{key}: list seeds under seeds.")
        axes.append([_Point(axis, v, f"{axis}={text}", [f"--{axis}={text}"], True) for text, v in points.items()])
    return axes


def _samples(space: tuning.Space) -> list[str]:
    """A word for each option, with one of its values."""
    return as_flags(
        {o: values["low"] if isinstance(values, dict) else as_list(values)[0] for o, values in space.items()}
    )


def _seeds(value: Any, key: str) -> list[int]:
    seeds = as_list(value)
    require(all(type(seed) is int and seed >= 0 for seed in seeds), f"{key} must be whole numbers, not {seeds}.")
    require(seeds and len(set(seeds)) == len(seeds), f"{key} must list each seed once, not {seeds}.")
    return seeds


def _limit(runs: int) -> None:
    require(runs <= _MOST_RUNS, f"it asks for {runs:,} runs, and the limit is {_MOST_RUNS:,}.")
