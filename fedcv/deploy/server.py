"""One run with real sites, at the server. A hub conducts each of its runs so."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedcv.data.policy import Refusal
from fedcv.deploy.building import Parts
from fedcv.deploy.connection import Door
from fedcv.deploy.dispatcher import SECONDS_TO_TELL, Channel, Dispatcher
from fedcv.deploy.envelope import Envelope
from fedcv.deploy.queue import new_run_name
from fedcv.deploy.remote import Deployment, RoundLost
from fedcv.deploy.settings import for_sites, shared_settings
from fedcv.engine.client.lightning_api import uncompiled
from fedcv.errors import FedCVError, require, require_positive, warn_unused
from fedcv.run.modules import copy_of
from fedcv.run.trainer import Trainer
from fedcv.storage.files import read_json
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder
from fedcv.system.console import say
from fedcv.system.version import __version__


@dataclass(frozen=True)
class Patience:
    """The seconds to wait for a site's answer, and the share of training sites that it takes to go on after that."""

    timeout: float
    quorum: float

    def __post_init__(self) -> None:
        require_positive("The server", timeout=self.timeout)
        require(0 < self.quorum <= 1, f"--quorum must be above 0 and at most 1, not {self.quorum}.")

    def dispatcher(self, channel: Channel, sites: list[str] | None = None) -> Dispatcher:
        return Dispatcher(channel, self.timeout, self.quorum, sites)


def serve(
    parts: Parts, config: dict[str, Any], send_embeddings: bool, door: Door, patience: Patience
) -> dict[str, Any]:
    """Listen for one run, and return its summary. A supervisor can start it again and again with the same command."""
    if (summary := finished(parts.trainer)) is not None:
        advice = "For a new one, choose another --trainer.run_dir, or set --trainer.overwrite true"
        say(f"The run in {parts.trainer.run_dir} has finished, and is left as it is. {advice}.")
        return summary
    with door.opened() as link:
        dispatcher = patience.dispatcher(link)
        dispatcher.briefing = briefing(new_run_name(), for_sites(config), send_embeddings, door)
        try:
            summary = conduct(parts, shared_settings(config, parts.data, send_embeddings), dispatcher)
        except Exception as error:
            if dispatcher.has_asked or isinstance(error, Refusal):  # a mistyped restart leaves the sites waiting
                say("The run cannot go on. Telling the sites.")
                dispatcher.dismiss(reason_for_sites(error), SECONDS_TO_TELL)
            raise
        dispatcher.dismiss()
    return summary


def conduct(parts: Parts, settings: dict[str, Any], dispatcher: Dispatcher) -> dict[str, Any]:
    """Begin or resume a run, and return its summary. A lost round is repeated from the checkpoint before it."""
    (trainer, model, data), federate = parts, partial(Deployment, dispatcher, settings)
    start = "last" if not trainer.overwrite and RunFolder(trainer.run_dir or Path()).holds_results() else None
    unbuilt = copy_of(uncompiled(model))
    while True:
        try:
            return trainer.fit_with(federate, model, data, start)
        except RoundLost as lost:
            say(f"A site was restarted during a secure sum. Repeating round {lost}.")
            model = copy_of(unbuilt)
            if lost.args[0] > 1:
                start, trainer.overwrite = "last", False


def finished(trainer: Trainer) -> dict[str, Any] | None:
    """The summary of the run in its folder, if that is over and is not to be replaced."""
    path = RunFolder(trainer.run_dir or Path()).summary
    return read_json(path, FORMAT_VERSION) if path.exists() and not trainer.overwrite else None


def briefing(run: str, config: dict[str, Any], send_embeddings: bool, door: Door) -> Envelope:
    """What a standing site builds the run from, and what any site knows the others by."""
    submitted = {"fedcv": __version__, "config": config, "send_embeddings": send_embeddings}
    return {"run": run, "submitted": submitted, "certificates": door.certificates()}


def reason_for_sites(error: Exception) -> str:
    return str(error) if isinstance(error, FedCVError) else "See the error in its log."


def check_trainer(trainer: Trainer) -> None:
    require(not trainer.plan.pooled, "trainer.pooled needs all data in one place. Use fedcv fit.")
    if trainer.plan.policy is not None:
        warn_unused("trainer.site_policy", "each real site sets its own, with --allow and --minimum_count")
        trainer.plan = replace(trainer.plan, policy=None)
    require(trainer.fabric.world_size == 1, "A server or a real site is one process: set trainer.devices to one.")
