"""A site that stays connected, and builds each run from the config that the hub sends."""

import gc
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningDataModule

from fedcv.data.policy import Refusal, only_models
from fedcv.deploy.building import SiteBuilder
from fedcv.deploy.envelope import Envelope
from fedcv.deploy.host import Host, Mismatch
from fedcv.deploy.premises import Premises
from fedcv.deploy.queue import FORMAT_VERSION, write_json
from fedcv.errors import FedCVError
from fedcv.storage.files import read_json
from fedcv.system.console import say
from fedcv.system.version import __version__

_log = logging.getLogger("fedcv")


@dataclass(frozen=True)
class Allowance:
    """What a site's operator gives it, and lets a submitted config use.

    Attributes:
        options: By dotted name, such as data.path.
        classes: Those that it may build, besides the ones that fedcv ships.
        models: The pretrained models that it may download or read.
        check_data: Raises ``Refusal`` for a data module that is not for this site's kind of data.
        is_of_people: Whether a data module takes labels for people, and so keeps their names at the site.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    classes: Collection[str] = ()
    models: Collection[str] = ()
    send_embeddings: bool = False
    check_data: Callable[[LightningDataModule | None], None] = lambda data: None
    is_of_people: Callable[[LightningDataModule | None], bool] = lambda data: False


@dataclass
class _Memory:
    """What a site knows of its data from earlier runs. It outlasts a restart.

    Attributes:
        records, samples: Those of the last run that read the data.
        people: Whether the last run that finished took the labels for people.
    """

    records: list[str] = field(default_factory=list)
    samples: int | None = None
    people: bool = False


class StandingSite:
    """It answers as a ``Host`` does, through one for each run. Whatever ends a run here ends only that run."""

    refusal: Refusal | None = None

    def __init__(self, premises: Premises, allowance: Allowance) -> None:
        self._premises, self._allowance, self.audit = premises, allowance, premises.audit
        self._host: Host | None = None
        self._run, self._submitted = "", None
        self._of_people, self._file = False, premises.home / "standing.json"
        stored = read_json(self._file, FORMAT_VERSION) if self._file.exists() else {}
        self._memory = _Memory(**{name: stored[name] for name in vars(_Memory()) if name in stored})
        self._about()  # now, so that a damaged ledger shows at once

    def answer(self, request: Envelope) -> Envelope:
        try:
            with only_models(self._allowance.models):
                return self._answer(request)
        except Exception as error:
            _log.warning("Run %s ends here: %s", self._run, error, exc_info=not isinstance(error, FedCVError | OSError))
            answer = self.farewell(error)
        self.close()
        return answer

    def farewell(self, error: Exception) -> Envelope:
        """Other errors than these two may name its files or its samples."""
        told = str(error) if isinstance(error, Refusal | Mismatch) else "see its own log."
        return self._noted({"refused" if isinstance(error, Refusal) else "failed": told})

    def close(self) -> None:
        if self._host is not None:
            self._host.close()
            self._host = self._submitted = None
            gc.collect()  # a run's modules refer to each other

    def _answer(self, request: Envelope) -> Envelope:
        if "submitted" in request and (request["run"], request["submitted"]) != (self._run, self._submitted):
            self.close()
            self._run = str(request["run"])[:100]
            say(f"Run {self._run} begins.")
            self._host, self._submitted = self._admit(request["submitted"]), request["submitted"]
        if request["ask"] == "leave":
            if self._host is not None:
                reason = request.get("reason")
                say(f"Run {self._run} has ended. {reason or f'Its files are in {self._host.folder}.'}")
            self.close()
        if request["ask"] in ("ping", "leave"):
            if self._host is not None and self._host.refusal:
                raise self._host.refusal
            return self._noted({"about": self._about()})
        if self._host is None:
            return self._noted({"unprepared": True})
        from_first_release = "known" in request and "offered_under" not in request["known"]  # which pooled nothing
        if request.get("run", self._run) != self._run or from_first_release:
            raise Refusal("The hub has asked for the state of another run, or of one that fedcv 0.1.0 began.")
        answer = self._host.answer({key: value for key, value in request.items() if key != "settings"})
        if request["ask"] in ("holdings", "export") and self._host.samples is not None:
            people = self._of_people if request["ask"] == "export" else self._memory.people
            self._memory = _Memory(self._host.records, self._host.samples, people)
            write_json(self._file, vars(self._memory))
        return answer

    def _admit(self, submitted: dict[str, Any]) -> Host:
        allowance = self._allowance
        if submitted["fedcv"] != __version__:
            raise Mismatch(f"The hub has fedcv {submitted['fedcv']}, and this site {__version__}.")
        if (embeddings := bool(submitted["send_embeddings"])) and not allowance.send_embeddings:
            raise Refusal("The run needs test clips' embeddings. To permit that, the site must set --send_embeddings.")
        trainer, model, data = SiteBuilder(allowance.classes, allowance.options).build(submitted["config"])
        allowance.check_data(data)
        self._of_people = allowance.is_of_people(data)
        if self._memory.people and not self._of_people and "data.class_path" not in allowance.options:
            raise Refusal(
                "This site has served re-identification, so its labels are people, and the run would send their names. "
                f"If they are not, the site must join with --data {type(data).__name__}."
            )
        if trainer.plan.pooled:
            raise Refusal("trainer.pooled needs all data in one place.")
        parts = model, data, trainer.callbacks, trainer.plan, trainer.fabric
        return Host(self._premises, *parts, {"send_embeddings": embeddings})

    def _about(self) -> dict[str, Any]:
        left = self._premises.vault().share_left(self._memory.records)
        return {"version": __version__, "samples": self._memory.samples, "budget_left": left}

    def _noted(self, answer: Envelope) -> Envelope:
        self.audit.note(self._run, answer)
        return answer
