"""An argument parser with short errors, which needs neither Lightning nor PyTorch."""

import re
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, set_loader

from fedcv.errors import FedCVError
from fedcv.run.configs import load_yaml

_NOISE = (
    *("Does not validate", "Subtypes:", "Errors:", "Given value type", "Given value: Namespace"),
    *("Given value: [Namespace", "Expected a <class 'NoneType'>"),
)
set_loader("fedcv", load_yaml, (yaml.YAMLError,))


class PlainParser(ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"parser_mode": "fedcv", **kwargs})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        name = unknown_option(message)
        raise own_error(ex) or FedCVError(f"There is no option {name}." if name else shortened(message))


def own_error(error: BaseException | None) -> FedCVError | None:
    """Our own error, if jsonargparse has wrapped one."""
    while error is not None and not isinstance(error, FedCVError):
        error = error.__cause__ or error.__context__
    return error


def unknown_option(message: str) -> str | None:
    found = re.search(r"(?:[Oo]ption '|[Uu]nrecognized arguments: --)([\w.]+)", message)
    return found[1] if found and re.search("accept|ecognized", message) else None


def shortened(message: str) -> str:
    """jsonargparse's message, without the list of types that it tried."""
    lines = [line.strip(" -") for line in message.splitlines()]
    return re.sub(r"<class '(\w+)'>", r"\1", " ".join(line for line in lines if not line.startswith(_NOISE)))
