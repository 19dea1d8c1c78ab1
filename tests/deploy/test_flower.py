"""A server and three sites as separate processes on 127.0.0.1, over Flower."""

import csv
import json
import os
import signal
import ssl
from pathlib import Path

import httpx
import pytest
import torch

from fedcv.cli import main
from fedcv.deploy.host import Host
from fedcv.deploy.versions import Versions
from fedcv.engine.server.round import Rounds
from fedcv.storage.checkpoint import find_checkpoint, read_server_state
from tests.deploy.sites import SITES, Deployed, weights
from tests.processes import after

pytestmark = pytest.mark.slow

TOLERANCE = 1e-6


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize("case", ["scaffold", "clustering"])
def test_real_sites_end_where_the_simulation_does(case):
    deployed = Deployed(case, "--trainer.rounds=3")
    commands = [deployed.serve(), *map(deployed.join, SITES)]
    deployed.simulate()
    assert [command.status() for command in commands] == [0] * 4, [command.log for command in commands]
    real, simulated = summary("server/run"), summary("simulated")
    assert real["metrics"] and real["metrics"] == pytest.approx(simulated["metrics"], abs=TOLERANCE)
    assert real["bytes_by_kind"] == simulated["bytes_by_kind"]
    assert real["protection"] == simulated["protection"] == ["secure_sum", "minimum_count"] * (case == "scaffold")
    assert real["scoring_bytes_by_kind"]["up/scores"] == simulated["scoring_bytes_by_kind"]["up/scores"]
    homes = [next(Path(site, f"runs/site-{site}").glob("2*")) for site in SITES]
    for folder in ("server/run", *homes):
        torch.testing.assert_close(weights(folder), weights("simulated"), rtol=0, atol=TOLERANCE)
    assert [path.name for path in Path("server/run/checkpoints").glob("*/*")] == ["server.safetensors"]
    assert list((homes[0] / "state").iterdir())
    if case == "clustering":
        assigned = [row for home in homes for row in table(home / "assignments.csv")]
        by_id = {row["id"]: row for row in table("simulated/assignments.csv")}
        assert {row["id"]: row for row in assigned} == by_id and not Path("server/run/assignments.csv").exists()


def die_after(owner, method, when):
    return after(owner, method, lambda *arguments: when(*arguments) and os.kill(os.getpid(), signal.SIGKILL))


def test_killing_a_site_and_then_the_server_loses_no_round_and_keeps_scaffolds_invariant():
    deployed = Deployed("scaffold")
    # Both die with the round's new state on the sites' disks, and with nothing of it in a checkpoint.
    in_round_4 = die_after(Rounds, "run", lambda rounds, _: rounds.server.round == 4)
    server = deployed.serve("--timeout", 3, "--quorum", 0.6, prepare=in_round_4)
    west = deployed.join("west", prepare=die_after(Host, "_work", lambda host, call, jobs: call.round == 2))
    others = [deployed.join(site) for site in SITES[:2]]
    assert (west.status(), server.status()) == (-signal.SIGKILL, -signal.SIGKILL)
    assert "Site west has not answered in 3 s. Continuing without it." in server.log
    before = table("server/run/metrics.csv")
    assert [row["replies"] for row in before] == ["3", "2", "2"]

    west.start()
    server = deployed.serve()
    assert [command.status() for command in (server, west, *others)] == [0] * 4
    after = table("server/run/metrics.csv")
    assert [row["replies"] for row in after] == ["3", "2", "2", "3", "3"]
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))

    saved = read_server_state(find_checkpoint(Path("server/run")))
    stores = [Versions(Path(site, f"runs/site-{site}", saved["roster"]["run"], "state")) for site in SITES]
    own = [store.load(i, saved["versions"][i])["control"] for i, store in enumerate(stores)]
    sizes = [saved["roster"]["sites"][site]["holdings"][0][1] for site in SITES]
    control = saved["server"]["callbacks"][0]["control"]
    mean = {name: sum(n * c[name] for n, c in zip(sizes, own, strict=True)) / sum(sizes) for name in control}
    assert len(set(sizes)) > 1 and max(c.abs().max() for c in control.values()) > 0.01
    torch.testing.assert_close(control, mean, rtol=0, atol=TOLERANCE)


def test_a_round_is_repeated_if_a_site_that_it_needs_loses_its_keys_in_a_restart():
    deployed = Deployed("scaffold", "--trainer.rounds=2")
    server = deployed.serve("--quorum", 1)
    west = deployed.join("west", prepare=die_after(Host, "_work", lambda host, call, jobs: call == ("train", 2)))
    others = [deployed.join(site) for site in SITES[:2]]
    assert west.status() == -signal.SIGKILL
    west.start()
    deployed.simulate()
    assert [command.status() for command in (server, west, *others)] == [0] * 4 and "Repeating round 2" in server.log
    torch.testing.assert_close(weights("server/run"), weights("simulated"), rtol=0, atol=TOLERANCE)


def test_a_refusal_ends_the_server_and_every_site_with_its_reason():
    deployed = Deployed("scaffold", "--config=method/quantize")
    commands = [deployed.serve(), deployed.join("north", "--allow=single_replies"), *map(deployed.join, SITES[1:])]
    for command in commands:
        assert command.status() == 2 and "every site must join with --allow single_replies." in command.log
    for site in SITES:  # so the server had none to wait for
        last = Path(site, f"runs/site-{site}/audit.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["message"] == "acknowledgement"
    assert "The server has ended the run. Site " in commands[1].log and not Path("server/run/config.yaml").exists()


def test_any_other_error_at_the_server_ends_the_sites_too():
    deployed = Deployed("scaffold")
    Path("west/data/clips.csv").write_text(Path("west/data/clips.csv").read_text().replace(".npy,3,", ".npy,1,"))
    for command in [deployed.serve(), *map(deployed.join, SITES)]:
        assert command.status() == 2 and "north and west" in command.log, command.log


def test_only_sites_with_a_valid_key_and_the_same_settings_get_in():
    deployed = Deployed("scaffold", "--trainer.rounds", "1")
    assert main(["keys", "theirs", "--host", "127.0.0.1", "--sites", "north,south"]) == 0
    Path("theirs/north/ca.crt").write_bytes(Path("keys/north/ca.crt").read_bytes())
    server = deployed.serve()
    server.until("Listening on 127.0.0.1")
    refused = {
        "does not know its key": deployed.join("north", "--keys", "../theirs/north"),
        "cannot be trusted": deployed.join("south", "--keys", "../theirs/south"),
        "model.lr is 0.004 at the server, and 0.5 at the site": deployed.join("west", "--model.lr", 0.5),
    }
    for reason, site in refused.items():
        assert site.status() == 2 and reason in site.log
    server.until("Refused a site at 127.0.0.1")
    server.until("Site west has stopped: The settings differ: model.lr is 0.004 at the server")

    trusting = ssl.create_default_context(cafile="keys/north/ca.crt")
    with httpx.Client(base_url=f"https://{deployed.address}", verify=trusting, trust_env=False) as client:
        for path in ("/v1/control/register-node", "/v1/control/start-run", "/docs"):
            assert client.post(path, content=b"x").status_code == 404
        unsigned = client.post("/v1/fleet/pull-messages", content=b"", headers={"content-type": "application/protobuf"})
        assert unsigned.status_code == 401

    server.process.terminate()
    assert server.status() == 128 + signal.SIGTERM and "To continue: the same command" in server.log
    sites = [deployed.join(site) for site in SITES]
    sites[0].until("Waiting for the server")
    server.start()
    assert [command.status() for command in (*sites, server)] == [0] * 4
    assert "Scaffold" in Path("server/run/config.yaml").read_text()
    assert main(["report", "server/run"]) == 0 and Path("server/run/report/index.html").exists()
    server.start()
    assert server.status() == 2 and "holds a finished run" in server.log
