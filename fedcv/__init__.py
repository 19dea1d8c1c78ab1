"""Federated learning for cameras and other multi-view data, on PyTorch Lightning and Fabric."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fedcv import _moved
from fedcv.version import __version__ as __version__

if TYPE_CHECKING:
    from fedcv.data.partition import IID, ByGroup, Dirichlet, Partitioner
    from fedcv.data.sites import FederatedDataModule, Site
    from fedcv.engine.callback import Aggregator, Callback, Codec, Stage, Summation
    from fedcv.engine.client.interface import Client
    from fedcv.engine.message import Message, Tensors
    from fedcv.engine.plan import Phase
    from fedcv.engine.server.interface import Server
    from fedcv.engine.totals import Tally
    from fedcv.engine.weights import model_tensors
    from fedcv.errors import FedCVError
    from fedcv.loading import load_model, save_model
    from fedcv.module import ClientModule, require_embedding
    from fedcv.run.trainer import Trainer

__all__ = [
    "IID",
    "Aggregator",
    "ByGroup",
    "Callback",
    "Client",
    "ClientModule",
    "Codec",
    "Dirichlet",
    "FedCVError",
    "FederatedDataModule",
    "Message",
    "Partitioner",
    "Phase",
    "Server",
    "Site",
    "Stage",
    "Summation",
    "Tally",
    "Tensors",
    "Trainer",
    "load_model",
    "model_tensors",
    "require_embedding",
    "save_model",
]
_HOMES = (
    *("data.partition", "data.sites", "engine.callback", "engine.client.interface", "engine.message", "engine.plan"),
    *("engine.server.interface", "engine.totals", "engine.weights", "errors", "loading", "module", "run.trainer"),
)


def _on_first_use(name: str) -> Any:
    """The public names need PyTorch, which the command's help must not wait for."""
    if name in __all__:
        for home in _HOMES:
            globals().update({n: value for n, value in vars(import_module(f"fedcv.{home}")).items() if n in __all__})
        return globals()[name]
    if name.isidentifier() and not name.startswith("_") and find_spec(f"fedcv.{name}"):
        return import_module(f"fedcv.{name}")
    raise AttributeError(f"module 'fedcv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:
    __getattr__ = _on_first_use
_moved.install()
