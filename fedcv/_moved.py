"""The module paths of fedcv 0.1.0 that have moved. Importing one gives what it held, under the names it had then."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ENGINE = {
    "allocator": "run.allocator",
    "assembly": "run.setup",
    "catalogue": "engine.server.versions",
    "checkpoint": "storage.checkpoint",
    "cohort": "engine.stacked.cohort",
    "evaluation": "engine.server.evaluation",
    "federation": "run.federation",
    "history": "run.history",
    "lightning_api": "engine.client.lightning_api",
    "loaders": "data.loaders",
    "local": "engine.client.loop engine.client.step",
    "loggers": "run.loggers",
    "means": "engine.totals",
    "model_file": "storage.model_file",
    "partition": "data.partition",
    "ranks": "engine.processes.ranks",
    "resident": "engine.client.resident",
    "run": "run.run",
    "run_folder": "storage.run_folder",
    "simulation": "run.simulation",
    "sites": "data.sites",
    "stack": "engine.stacked.stack",
    "stacking": "engine.stacked.stacker",
    "storage": "storage.tensors",
    "store": "storage.client_states engine.client.state",
    "trainer": "run.trainer",
    "vectorise": "engine.stacked.vectorise",
    "worker": "engine.processes.worker engine.link",
}
MOVED: dict[str, list[str]] = {
    **{f"fedcv.engine.{old}": [f"fedcv.{new}" for new in places.split()] for old, places in _ENGINE.items()},
    **{f"fedcv.video.{n}": [f"fedcv.video.io.{n}"] for n in ("cache", "decode", "layouts", "manifest", "names")},
    **{f"callbacks._{n}": [f"callbacks.support.{n}"] for n in ("blocks", "experts", "packing", "signatures")},
    "fedclust.terms": ["fedclust.agreement"],
    "fedcv.cli.configs": ["fedcv.run.configs"],
    "fedcv.deploy.attendance": ["fedcv.deploy.dispatcher"],
    "fedcv.digests": ["fedcv.storage.digests"],
    "fedcv.files": ["fedcv.storage.files"],
    "fedcv.tables": ["fedcv.data.tables"],
    "fedcv.video.terms": ["fedcv.video.agreement"],
}
_RENAMED = {
    "Assembly": "Setup",
    "Attendance": "Dispatcher",
    "Catalogue": "TensorVersions",
    "Consensus": "BlockAgreement",
    "LocalLoop": "ClientLoop",
    "LocalSites": "InProcessLink",
    "LocalTrainer": "TrainerStandIn",
    "StateStore": "ClientStates",
    "quickened": "fast_loader",
}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for place in reversed(MOVED[module.__name__]):
            vars(module).update({n: v for n, v in vars(import_module(place)).items() if not n.startswith("__")})
        vars(module).update({old: vars(module)[new] for old, new in _RENAMED.items() if new in vars(module)})


def install() -> None:
    sys.meta_path.append(_Importer())
