"""The deployment guide's commands on 127.0.0.1, as separate processes, through kills, a newcomer and a revocation."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from fedcv.cli import main
from fedcv.deploy.host import Host
from fedcv.deploy.queue import HubFolder, Job
from fedcv.deploy.status import status_of
from fedcv.engine.server.round import Rounds
from tests.deploy.sites import SITES, free_address
from tests.deploy.standing import NETWORK, RIDGE, Standing, add_clips, model, summary
from tests.deploy.test_submitted import PLUGIN
from tests.processes import Command, die_after
from tests.test_docs import blocks

GUIDE = "docs/deployment.md"


def commands_of_the_guide():
    text = "".join(blocks(GUIDE, "sh"))
    assert re.search(r"ExecStart=\S+/(fedcv .*)", *blocks(GUIDE, "ini"))[1] in text.splitlines()
    text = re.sub(r"--host \S+", "--host 127.0.0.1", re.sub(r"--address \S+", f"--address {free_address()}", text))
    return [line.split()[1:] for line in text.splitlines()]


def smaller(options):
    return re.sub(r"--config \S+", "", options).split()


@pytest.mark.slow
def test_a_federation_stands_through_runs_kills_and_changes_of_members(monkeypatch, capsys):
    keys, serve, stay, first, second, show, predict, report, add, forget = commands_of_the_guide()
    first, second = first + smaller(RIDGE), second + smaller(NETWORK)
    assert main(keys) == 0
    undisturbed = Standing(" ".join(SITES), "undisturbed")
    expected = [model(undisturbed.run(" ".join(words[2:]).replace("--wait", ""))) for words in (first, second)]

    def join(site, prepare=None):
        Path(site, "clips").symlink_to("data"), Path(site, "keys").symlink_to("../keys")
        return Command(site, *(word.replace("north", site) for word in stay), prepare=prepare)

    def submit(words):
        return Command("user", *(word.replace("hub/", "../hub/") for word in words))

    Path("plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(Path.cwd())  # so every party could import the plugin
    monkeypatch.setattr("fedcv.deploy.flower.supernode._SECONDS_TO_GO_OFFLINE", 0.5)
    after_training = die_after(Rounds, "run", lambda rounds, _: rounds.server.round == 2)  # before its checkpoint
    hub, folder = Command(".", *serve, prepare=after_training), HubFolder(Path("hub"))
    sites = {site: join(site) for site in ("north", "south")}
    west = sites["west"] = join("west", die_after(Host, "_work", lambda host, call, _: "class_sums" in call.exchange))
    user = submit(first)
    assert west.status() == -signal.SIGKILL
    west.start(die_after(Host, "_work", lambda host, call, jobs: call == ("train", 2)))
    assert user.status() == 0 and "Run 1 has finished, and has learnt from north, south, west." in user.log
    user = submit(second)
    assert west.status() == -signal.SIGKILL
    west.start()
    assert hub.status() == -signal.SIGKILL and "Repeating round 2" in hub.log
    hub.start()
    assert user.status() == 0 and "Run 2 continues" in hub.log
    assert [model(run) for run in status_of(folder)["runs"]] == expected

    shutil.copytree("north/data", "new", ignore=shutil.ignore_patterns("*.csv"))
    capsys.readouterr()
    assert main(show) == main(predict) == main(report) == 0 and Path("hub/runs/2/report/index.html").exists()
    shown = capsys.readouterr().out
    assert "The current model is that of run 2." in shown and shown.count(".npy") == 18

    foreign = folder.job("2").for_sites
    foreign["trainer"]["callbacks"] = [{"class_path": "plugin.Mine"}]
    folder.submit(Job(foreign, foreign, 2))
    hub.until(lambda: folder.job("3").state == "failed")
    assert re.match(r"Site \w+ refuses the run: The run names plugin.Mine", folder.job("3").reason)
    assert not list(Path().glob("imported")) + list(Path().glob("*/imported"))

    assert main(add) == main(["revoke", "hub", "south"]) == 0
    add_clips("east")
    hub.until(lambda: "east" in json.loads(folder.status.read_text())["sites"])
    sites["east"], members = join("east"), ["east", "north", "west"]
    assert main([*second, "--trainer.rounds=1"]) == 0
    run = status_of(folder)["runs"][3]
    assert run["learnt_from"] == members and "secure_sum" in summary(run)["protection"]
    hub.until(
        lambda: [s["name"] for s in status_of(folder)["sites"] if s["connected"] and s["samples"] == 12] == members
    )
    revoked = sites.pop("south")
    assert revoked.status() == 2 and "has revoked it" in revoked.log

    for command in (hub, *sites.values()):
        command.process.terminate()
    for command in (hub, *sites.values()):
        assert command.status() == 0 and all(re.match(r"\d{4}-\S+T\S+ ", line) for line in command.log.splitlines())
    assert not status_of(folder)["hub"]["up"]
    assert main(forget) == 0 and capsys.readouterr().out.count("has learnt from west, which is forgotten. Run ") == 3
