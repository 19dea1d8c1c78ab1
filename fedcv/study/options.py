"""Which options a method has, and where among its words one of them takes effect."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from fedcv.errors import FedCVError
from fedcv.run.configs import find_config, read_configs, shipped_configs
from fedcv.storage.run_folder import RunFolder

_CONFIG = ("config", "c")
_CHOOSE_CLASSES = (*_CONFIG, "model", "data", "data.encoder", "trainer.callbacks", "trainer.partitioner")
_CALLBACKS = "trainer.callbacks."


class Inspector(Protocol):
    """What the command's parser knows."""

    def has(self, words: list[str], option: str, value: str) -> bool:
        """Whether the option exists after these words."""

    def unused(self, words: list[str]) -> dict[str, str]:
        """Of those, the ones that such a run does not read, each with the reason."""

    def names(self, words: list[str]) -> list[str]:
        """All options that do."""


def flags(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option's plain name, and its value."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag.startswith("--") or flag == "-c":
            yield plain_name(flag), value if equals else following


def plain_name(option: str) -> str:
    return option.lstrip("-").replace(".init_args", "").removesuffix("+")


def chooses_classes(words: list[str]) -> bool:
    """Such words must come before a method's, whose own options may be those of the classes."""
    return any(name.removesuffix(".class_path") in _CHOOSE_CLASSES for name, _ in flags(words))


def overrides(later: list[str], option: str) -> bool:
    """Whether configs among the later words set an option again, or choose the class that it belongs to."""
    for name in _set_by(later):
        owner = name.removesuffix(".class_path")
        if option == name or option.startswith(f"{owner}.") or name.startswith(f"{option}."):
            return True
    return False


def is_for_a_callback(option: str) -> bool:
    return option.startswith(_CALLBACKS)


def set_by_user(words: list[str]) -> set[str]:
    """The options among the words and in the user's own config files. A run's record of all options does not count."""
    found, shipped = {name for name, _ in flags(words)}, {path.resolve() for path in shipped_configs().values()}
    for path in (find_config(value) for name, value in flags(words) if name in _CONFIG):
        if path.is_file() and not RunFolder(path.parent).holds_run_config():
            found.update(key for _, options in read_configs(path, stop_at=shipped) for key in _keys(options))
    return found


def _set_by(words: list[str]) -> Iterator[str]:
    for name, value in flags(words):
        if name in _CONFIG:
            with suppress(FedCVError):  # the run will fail, and say why
                for _, options in read_configs(find_config(value)):
                    yield from _keys(options)
        elif name in _CHOOSE_CLASSES:
            yield name


def _keys(options: dict[str, Any], start: str = "") -> Iterator[str]:
    for key, value in options.items():
        yield from _keys(value, f"{start}{key}.") if isinstance(value, dict) else [plain_name(f"{start}{key}")]
