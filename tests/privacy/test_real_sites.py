"""Privacy with a server and sites that are apart."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

import fedcv
from callbacks import ClientDP, SecureSum
from fedcv import FedCVError
from fedcv.cli import main
from fedcv.deploy import keys
from fedcv.deploy.host import Host
from tests.deploy.test_policy import Three, real
from tests.deploy.test_protocol import OPTIONS, Part, Small, deploy
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit
from tests.privacy.test_dp import Model
from tests.privacy.test_secure_sum import STAGES


class WithoutTheLast(fedcv.Callback):
    def on_eligibility(self, server):
        server.exclude([2])


@pytest.mark.parametrize("stage", STAGES[2:])  # test_secure_sum.py loses clients at every stage
def test_a_site_is_lost_after_it_has_shared_its_keys_and_the_server_gets_the_sum_of_the_others(stage, caplog):
    def gone(site, request, answer):
        return False if site == "c" and request["call"][0] in STAGES[STAGES.index(stage) :] else None

    run = real(lambda: [SecureSum()], fault=gone)
    assert "Site c has not answered" in caplog.text
    # One that is lost at the last stage has sent its update, which stays in the sum.
    without = [] if stage == STAGES[-1] else [WithoutTheLast()]
    plain = fit(Small(), Three(), callbacks=without, **OPTIONS | {"rounds": 1, "wire": "fp32"})
    assert_same_weights(run.model, plain.model, 1e-6)


def test_a_site_trusts_only_keys_that_a_site_has_signed():
    keys.make_keys(Path("ours"), ["127.0.0.1"], ["a"])
    keys.make_keys(Path("ours"), [], ["b"])
    keys.make_keys(Path("theirs"), ["127.0.0.1"], ["b"])
    a, b, fake = (keys.SiteIdentity(Path(folder)) for folder in ("ours/a", "ours/b", "theirs/b"))
    for site in (a, b):
        site.meet([*keys.certificates(Path("ours/server")), *keys.certificates(Path("theirs/server"))])
    assert a.verify(b.sign(b"x").ljust(128, b"\0"), b"x") and b.verify(a.sign(b"x"), b"x")
    assert not any(a.verify(proof, b"x") for proof in (b.sign(b"y"), fake.sign(b"x"), bytes(128), b""))

    class Strict(fedcv.Trainer):
        def _connect(self, local):
            local.worker.loop.identity = type("Posed", (), {"sign": fake.sign, "verify": a.verify})
            return local

    with pytest.raises(FedCVError, match="not signed by a site"):
        Strict(callbacks=[SecureSum()], accelerator="cpu").fit(Quadratic(), Quadratics([1, 2]))


def test_keys_from_before_there_was_an_authority_still_work_and_can_be_certified(capsys):
    keys.make_keys(Path("k"), ["127.0.0.1"], ["a", "b"])
    shutil.rmtree("k/authority")
    with pytest.raises(FedCVError, match="Put it back"):
        keys.make_keys(Path("k"), [], ["c"])
    for name, other in ("ab", "ba"):  # as the last release left them
        Path("k", name, "authority.pub").unlink(), Path("k", other, "peers").mkdir()
        public = keys.private_key(Path("k", name))[1].public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        for folder in ("server/sites", f"{other}/peers"):
            Path("k", folder, f"{name}.pub").write_bytes(public)
    a, b = (keys.SiteIdentity(Path("k", name)) for name in "ab")
    assert a.verify(b.sign(b"x"), b"x") == b"b" and not a.lack_of_peers()

    assert main(["keys", "k", "--sites", "c"]) == 0 and "Copy k/a/authority.pub to" in capsys.readouterr().out
    a, c = (keys.SiteIdentity(Path("k", name)) for name in "ac")
    for site in (a, c):
        site.meet(keys.certificates(Path("k/server")))
    assert (a.verify(c.sign(b"x"), b"x"), c.verify(b.sign(b"x"), b"x")) == (b"c", b"b")
    assert keys.shared_secret(Path("k/c")) == keys.shared_secret(Path("k/a"))


def test_a_site_is_added_after_the_folders_have_moved_and_may_make_its_own_key():
    keys.make_keys(Path("k"), ["127.0.0.1"], ["a"])
    keys.make_keys(Path("own"), ["127.0.0.1"], ["b"])
    Path("k/server").rename("server"), Path("k/a").rename("a"), Path("k/b").mkdir()
    shutil.copy("own/server/sites/b.pub", "k/b")
    keys.make_keys(Path("k"), [], ["b"])
    assert not list(Path("k/b").glob("*.key")) and not list(Path("server").rglob("*.secret"))
    (a := keys.SiteIdentity(Path("a"))).meet(keys.certificates(Path("k/server")))
    assert a.verify(keys.SiteIdentity(Path("own/b")).sign(b"x"), b"x") == b"b"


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
    with pytest.raises(FedCVError, match="spent its privacy budget before round 1"):
        private(epsilon=9.0)
    with pytest.raises(FedCVError, match="spent its privacy budget before round 1"):
        private(sites=((0, 3), (4,)))
    for site in "ab":
        Path(site, "ledger.json").unlink()
    assert "seen/top1" in private(public_scores=True).summary["metrics"]
