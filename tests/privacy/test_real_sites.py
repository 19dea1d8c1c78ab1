"""Privacy with a server and sites that are apart."""

import json
import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import fedcv
from callbacks import ClientDP, SecureSum
from fedcv import FedCVError
from fedcv.cli import main
from fedcv.deploy import keys
from fedcv.deploy.host import Host
from tests.deploy.sites import SITES, Deployed, weights
from tests.deploy.test_protocol import Part, deploy
from tests.helpers import Quadratic, Quadratics
from tests.privacy.test_dp import Model
from tests.privacy.test_secure_sum import STAGES
from tests.processes import after


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES[2:])  # test_secure_sum.py loses clients at every stage
def test_a_site_is_killed_after_it_has_shared_its_keys_and_the_server_gets_the_sum_of_the_others(stage):
    deployed = Deployed("scaffold", "--trainer.rounds", "1", "--config", "method/secure_sum")
    Path("leave_out.py").write_text(
        "import fedcv\nclass West(fedcv.Callback):\n    def on_eligibility(self, server): server.exclude([2])"
    )
    kill = after(Host, "_work", lambda _, call, jobs: call.exchange == stage and os.kill(os.getpid(), signal.SIGKILL))
    server, west = deployed.serve("--timeout", 3), deployed.join("west", prepare=kill)
    others = [deployed.join(site) for site in SITES[:2]]
    assert [command.status() for command in (west, server, *others)] == [-signal.SIGKILL, 0, 0, 0], server.log
    assert "Site west has not answered" in server.log
    # One that dies at the last stage has sent its update, which stays in the sum.
    without = [] if stage == STAGES[-1] else ["--trainer.callbacks+=leave_out.West"]
    assert main(["fit", *deployed.options[:-2], *without, "--data.path=whole", "--trainer.run_dir=plain"]) == 0
    torch.testing.assert_close(weights("server/run"), weights("plain"), rtol=0, atol=1e-6)


def test_a_site_trusts_only_keys_that_a_site_has_signed():
    keys.make_keys(Path("ours"), ["127.0.0.1"], ["a"])
    keys.make_keys(Path("ours"), [], ["b"])
    keys.make_keys(Path("theirs"), ["127.0.0.1"], ["b"])
    a, b, fake = (keys.SiteIdentity(keys.private_key(Path(f))[1], Path(f)) for f in ("ours/a", "ours/b", "theirs/b"))
    assert a.verify(b.sign(b"x").ljust(128, b"\0"), b"x") and b.verify(a.sign(b"x"), b"x")
    assert not any(a.verify(proof, b"x") for proof in (b.sign(b"y"), fake.sign(b"x"), bytes(128), b""))

    class Strict(fedcv.Trainer):
        def _connect(self, local):
            local.worker.loop.identity = type("Posed", (), {"sign": fake.sign, "verify": a.verify})
            return local

    with pytest.raises(FedCVError, match="not signed by a site"):
        Strict(callbacks=[SecureSum()], accelerator="cpu").fit(Quadratic(), Quadratics([1, 2]))


def private(epsilon=8.0, sites=((0, 1), (2,)), **options):
    def stack():
        return {"callbacks": [ClientDP(epsilon, **options), SecureSum()], "rounds": 2}

    hosts = []
    with patch("tests.deploy.test_protocol.Host", lambda *parts: hosts.append(Host(*parts)) or hosts[-1]):
        try:
            return deploy(Model, {name: Part(*numbers) for name, numbers in zip("ab", sites, strict=True)}, stack)
        finally:
            for host in hosts:
                host.close()


@pytest.mark.slow
def test_a_sites_budget_outlasts_the_run_and_its_scores_stay_with_it():
    run = private()
    assert run.summary["metrics"] == {} and "Scores stayed" in run.summary["remarks"]["public"]
    sent = {kind for *_, answer in run.wires.log for reply, _ in answer.get("replies", {}).values() for kind in reply}
    assert sent == {"budget", "secure_sum", "update", "buffers", "summed_loss", "scores"}
    assert all(answer["holdings"][0][5] for *_, answer in run.wires.log if "holdings" in answer)  # keyed, so not ""
    assert json.loads(Path("b/ledger.json").read_text())["ledgers"]["client 2"]["spent"] == 1
    with pytest.raises(FedCVError, match="spent its privacy budget before round 1"):
        private()
    with pytest.raises(FedCVError, match="under other terms"):
        private(epsilon=9.0)
    with pytest.raises(FedCVError, match="spent its privacy budget before round 1"):
        private(sites=((0, 3), (4,)))
    for site in "ab":
        Path(site, "ledger.json").unlink()
    assert "seen/top1" in private(public_scores=True).summary["metrics"]
