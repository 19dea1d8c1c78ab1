"""The optional libraries that do the accounting and the cryptography."""

from importlib import import_module
from typing import Any

from fedcv.errors import FedCVError


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise FedCVError(f"This needs {name.partition('.')[0]}: pip install 'fedcv[privacy]'.") from error
