"""Finding and reading what ``--config`` names."""

import copy
import re
from collections.abc import Container, Iterator
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from fedcv import limits
from fedcv.data.tables import read_text
from fedcv.errors import FedCVError, listing, require, suggestion

_DEEPEST, _MOST_REPEATED, _MOST_INCLUDED = 40, 20_000, 200


def shipped_configs(studies: bool = False) -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # wheel or checkout
    return dict(_configs_in(folder, studies))


@cache
def _configs_in(folder: Path, studies: bool) -> dict[str, Path]:
    files = [path for path in folder.rglob("*.yaml") if (path.parent == folder / "study") == studies]
    files.sort(key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in files}


def find_config(name: str, studies: bool = False) -> Path:
    """A file, or else a shipped config, or else a run folder's config."""
    path, shipped = Path(name).expanduser(), shipped_configs(studies)
    if path.exists() and not path.is_dir():
        return path
    if (short := name.replace("\\", "/").removesuffix(".yaml")) in shipped:
        return shipped[short]
    if studies:
        require(f"study/{short}" in shipped, f"There is no study {name}. Give a file, or one of {listing(shipped)}.")
        return shipped[f"study/{short}"]
    if (config := path / "config.yaml").is_file():
        return config
    hint = f" Did you mean method/{name}?" if f"method/{name}" in shipped else suggestion(name, shipped)
    raise FedCVError(f"--config {name}: there is no such file or shipped config.{hint} fedcv fit --help lists those.")


def read_configs(
    path: Path, including: tuple[Path, ...] = (), stop_at: Container[Path] = ()
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A config's options in the order in which they apply. Those of an ``include`` come where that key stands.

    The files in ``stop_at`` are not read, and have no options.
    """
    for count, part in enumerate(_included(path, including, stop_at)):
        require(count <= 2 * _MOST_INCLUDED, f"{path} includes more than {_MOST_INCLUDED} configs, with those in them.")
        yield part


def _included(
    path: Path, including: tuple[Path, ...], stop_at: Container[Path]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    require(path.resolve() not in including, f"{path} includes itself.")
    options: dict[str, Any] = {}
    for key, value in () if path.resolve() in stop_at else read_config(path).items():
        if key != "include":
            options[key] = value
            continue
        yield path, options
        options = {}
        for name in map(str, value if isinstance(value, list) else [value]):
            beside = path.parent / name
            yield from _included(
                beside if beside.is_file() else find_config(name), (*including, path.resolve()), stop_at
            )
    yield path, options


def read_config(path: Path) -> dict[str, Any]:
    limits.YAML_BYTES.check(str(path), path.stat().st_size)
    try:
        content = load_yaml(re.sub(r"(?<=[:,-])\xa0", " ", read_text(path)))  # as pasted from a web page
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise FedCVError(f"{where}: this is not valid YAML: {getattr(error, 'problem', error)}.") from error
    require(content is not None, f"{path} is empty.")
    require(isinstance(content, dict), f"{path} must hold options, such as 'trainer:', 'model:' and 'data:'.")
    return content


def load_yaml(text: str) -> Any:
    return copy.deepcopy(_loaded(text))


@lru_cache(maxsize=512)  # the parser reads each option's value many times
def _loaded(text: str) -> Any:
    return yaml.load(text, _Loader)


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: 1e-4 is a number; 010, 1:30, NO and a date are text; a key may not come twice."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._repeated = 0
        self._extents: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measures each node as it would be with its aliases written out: how many values it has, and how deep."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)

        def check(condition: bool, problem: str) -> None:
            if not condition:
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

        self._depth += 1
        check(self._depth <= _DEEPEST, too_deep := f"it nests more than {_DEEPEST} levels deep")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            check(id(node) in self._extents, "an anchor contains itself")
            self._repeated += self._extents[id(node)][0]
            check(self._repeated <= _MOST_REPEATED, f"its aliases expand to more than {_MOST_REPEATED:,} values")
            check(self._depth + self._extents[id(node)][1] <= _DEEPEST, too_deep)
        elif isinstance(node, yaml.ScalarNode):
            self._extents[id(node)] = 1 + len(node.value) // 100, 1
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes, depths = zip((0, 0), *(self._extents[id(child)] for child in children), strict=True)
            self._extents[id(node)] = 1 + sum(sizes), 1 + max(depths)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern)
        for tag, pattern in resolvers
        if not tag.endswith((":bool", ":int", ":float", ":timestamp", ":value"))
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?(0|[1-9]\d*(_\d{3})*)$"), "+-0123456789")
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)$"),
    "+-.0123456789",
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(true|false)$", re.IGNORECASE), "tTfF")
