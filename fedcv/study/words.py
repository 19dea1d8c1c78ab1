"""The values of a study's YAML, as names and as the words of a command line."""

import json
import re
import shlex
from typing import Any

from fedcv.engine.seeds import derive_seed
from fedcv.errors import FedCVError, listing, require, suggestion


def named(value: Any, key: str) -> dict[str, Any]:
    """Entries by name. In a list, a bare word is a method's overlay, or else a config."""
    if not isinstance(value, list):
        return {str(name): entry for name, entry in as_mapping(value, key).items()} or {"": None}
    found: dict[str, Any] = {}
    for item in value:
        for name, entry in item.items() if isinstance(item, dict) else [(str(item), bare_options(str(item), key))]:
            require(str(name) not in found, f"{key} lists {name} twice.")
            found[str(name)] = entry
    return found or {"": None}


def named_options(value: Any, key: str) -> dict[str, list[str]]:
    return {name: as_words(entry, f"{key}: {name}") for name, entry in named(value, key).items()}


def bare_options(word: str, key: str) -> list[str]:
    if word.startswith("-"):
        return as_words(word, key)
    return ["--config", word if re.search(r"[/\\.]", word) or key != "methods" else f"method/{word}"]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{option}={as_text(value)}" for option, value in settings.items()]


def as_words(value: Any, key: str) -> list[str]:
    """Options as on a command line, as a list of its words, or as a mapping from option to value."""
    if isinstance(value, dict):
        pairs = [
            (name, item) for name, given in value.items() for item in (as_list(given) if name == "config" else [given])
        ]
        return [f"--{name}={as_text(item)}" for name, item in pairs]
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


def as_mapping(value: Any, key: str) -> dict[Any, Any]:
    require(value is None or isinstance(value, dict), f"{key} must have names, each with a colon after it.")
    return value or {}


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def known_names(given: Any, known: Any, kind: str) -> list[str]:
    for name in (names := list(map(str, given))):
        require(name in known, f"there is no {kind} {name}.{suggestion(name, known)} There are {listing(known)}.")
    return names


def label(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def slug(name: str) -> str:
    """A folder's name on any system, which no other name shares."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    return f"{plain}-{derive_seed(name) % 16**6:06x}".lstrip("-") if not re.fullmatch(r"seed \d+", name) else plain
