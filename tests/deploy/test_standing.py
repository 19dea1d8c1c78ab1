"""A hub and its sites as separate processes on 127.0.0.1, through kills, a newcomer and a revocation."""

import json
import re
import signal
from pathlib import Path

import pytest

from fedcv.cli import main
from fedcv.deploy.host import Host
from fedcv.deploy.queue import HubFolder, Job
from fedcv.deploy.status import status_of
from fedcv.engine.server.round import Rounds
from tests.deploy.sites import free_address
from tests.deploy.standing import NETWORK, RIDGE, Standing, add_clips, model, summary
from tests.deploy.test_submitted import PLUGIN
from tests.processes import Command, die_after


@pytest.mark.slow
def test_a_federation_stands_through_runs_kills_and_changes_of_members(monkeypatch):
    undisturbed = Standing("a b c", "undisturbed")
    expected = [model(undisturbed.run(line)) for line in (RIDGE, NETWORK)]
    folder = HubFolder(Path("hub")).create()
    for job in undisturbed.folder.jobs():
        folder.submit(Job(job.config, job.for_sites, job.rounds))
    Path("plugin.py").write_text(PLUGIN)
    foreign = undisturbed.folder.job("2").for_sites
    foreign["trainer"]["callbacks"] = [{"class_path": "plugin.Mine"}]
    folder.submit(Job(foreign, foreign, 2))

    def ended():
        return all(job.state not in ("queued", "running") for job in folder.jobs())

    def join(site, prepare=None):
        options = f"--stay --address {address} --keys ../keys/{site} --data.path data"
        return Command(site, "join", *options.split(), prepare=prepare)

    monkeypatch.syspath_prepend(Path.cwd())  # so every party could import the plugin
    monkeypatch.setattr("fedcv.deploy.flower.supernode._SECONDS_TO_GO_OFFLINE", 0.5)
    address = free_address()
    after_training = die_after(Rounds, "run", lambda rounds, _: rounds.server.round == 2)  # before its checkpoint
    hub = Command(".", "hub", "hub", "--address", address, "--keys", "keys/server", prepare=after_training)
    sites = {site: join(site) for site in "ab"}
    sites["c"] = join("c", die_after(Host, "_work", lambda host, call, jobs: "class_sums" in call.exchange))
    assert sites["c"].status() == -signal.SIGKILL
    sites["c"].start(die_after(Host, "_work", lambda host, call, jobs: call == ("train", 2)))
    assert sites["c"].status() == -signal.SIGKILL
    sites["c"].start()
    assert hub.status() == -signal.SIGKILL and "Repeating round 2" in hub.log
    hub.start()
    hub.until(ended)
    ridge, network, refused = status_of(folder)["runs"]
    assert [model(ridge), model(network)] == expected and "Run 2 continues" in hub.log
    assert re.match("Site . refuses the run: The run names plugin.Mine", refused["reason"])
    assert not list(Path().rglob("imported"))

    assert main(["keys", "keys", "--sites", "d"]) == main(["revoke", "hub", "b"]) == 0
    add_clips("d")
    hub.until(lambda: "d" in json.loads(folder.status.read_text())["sites"])
    sites["d"] = join("d")
    assert main(["submit", "hub", *NETWORK.split(), "--trainer.rounds=1", "--wait"]) == 0
    status = status_of(folder)
    assert (
        status["runs"][3]["learnt_from"] == ["a", "c", "d"] and "secure_sum" in summary(status["runs"][3])["protection"]
    )
    assert [(site["name"], site["connected"], site["samples"]) for site in status["sites"]] == [
        (s, True, 12) for s in "acd"
    ]
    revoked = sites.pop("b")
    assert revoked.status() == 2 and "has revoked it" in revoked.log

    for command in (hub, *sites.values()):
        command.process.terminate()
        assert command.status() == 0 and all(re.match(r"\d{4}-\S+T\S+ ", line) for line in command.log.splitlines())
    assert not status_of(folder)["hub"]["up"]
