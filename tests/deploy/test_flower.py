"""A server and three sites as separate processes on 127.0.0.1, over Flower."""

import json
import signal
import ssl
from pathlib import Path

import httpx
import pytest
import torch

from fedcv.cli import main
from tests.deploy.sites import SITES, Deployed, weights

pytestmark = pytest.mark.slow

TOLERANCE = 1e-6


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def assert_that_the_run_ended_where_the_simulation_did():
    real, simulated = summary("server/run"), summary("simulated")
    assert real["metrics"] and real["metrics"] == pytest.approx(simulated["metrics"], abs=TOLERANCE)
    assert real["bytes_by_kind"] == simulated["bytes_by_kind"]
    assert real["protection"] == simulated["protection"] == ["secure_sum", "minimum_count"]
    assert real["scoring_bytes_by_kind"]["up/scores"] == simulated["scoring_bytes_by_kind"]["up/scores"]
    homes = [next(Path(site, f"runs/site-{site}").glob("2*")) for site in SITES]
    for folder in ("server/run", *homes):
        torch.testing.assert_close(weights(folder), weights("simulated"), rtol=0, atol=TOLERANCE)
    assert [path.name for path in Path("server/run/checkpoints").glob("*/*")] == ["server.safetensors"]
    assert list((homes[0] / "state").iterdir())


def test_a_refusal_ends_the_server_and_every_site_with_its_reason():
    deployed = Deployed("scaffold", "--config=method/quantize", sites=SITES[:2])
    commands = [deployed.serve(), deployed.join("north", "--allow=single_replies"), deployed.join("south")]
    for command in commands:
        assert command.status() == 2 and "every site must join with --allow single_replies." in command.log
    for site in SITES[:2]:  # so the server had none to wait for
        last = Path(site, f"runs/site-{site}/audit.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["message"] == "acknowledgement"
    assert "The server has ended the run. Site " in commands[1].log and not Path("server/run/config.yaml").exists()


def test_any_other_error_at_the_server_ends_the_sites_too():
    deployed = Deployed("scaffold", sites=SITES[::2])
    Path("west/data/clips.csv").write_text(Path("west/data/clips.csv").read_text().replace(".npy,3,", ".npy,1,"))
    for command in [deployed.serve(), *map(deployed.join, SITES[::2])]:
        assert command.status() == 2 and "north and west" in command.log, command.log


def test_only_sites_with_a_valid_key_and_the_same_settings_get_in_and_they_end_where_the_simulation_does():
    deployed = Deployed("scaffold", "--trainer.rounds=2")
    deployed.simulate()  # first, so that the forks have all imports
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
    assert_that_the_run_ended_where_the_simulation_did()
    assert "Scaffold" in Path("server/run/config.yaml").read_text()
    server.start()
    assert server.status() == 0 and "has finished, and is left as it is" in server.log and "seen" in server.log
