"""What a site lets out by default, and what it refuses."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import callbacks
import fedcv
from callbacks import ClientDP, FedPer, Median, Quantize, SampleDP, Scaffold, SecureSum
from fedcv.cli import main
from fedcv.data.policy import Refusal, SitePolicy
from fedcv.deploy.dispatcher import Dispatcher
from fedcv.deploy.premises import Premises
from fedcv.deploy.versions import Versions
from fedcv.privacy.policy import protect
from fedcv.storage.checkpoint import find_checkpoint, read_server_state
from fedcv.testing.toy import ToyData
from fedcv.video import ActionClient, ClipDataModule, ReIDClient, ReIDDataModule
from tests.deploy.sites import SITES, write_clips
from tests.deploy.test_protocol import LIFTED, OPTIONS, SETTINGS, Part, Small, deploy
from tests.helpers import assert_same_weights, fit

DEFAULT, SINGLE, SAMPLES = SitePolicy(), SitePolicy(allow=("single_replies",)), SitePolicy(allow=("samples",))
SIZES = (6, 8, 12)


class Three(ToyData):
    def __init__(self, *numbers, batch_size=8):
        super().__init__(SIZES, batch_size)
        self._numbers = numbers or range(4)

    def sites(self):
        return [site for number, site in enumerate(super().sites()) if number in self._numbers]


def real(method=list, policy=DEFAULT, batch_size=8, **options):
    sites = {"a": (0,), "b": (1, 3), "c": (2,)}
    datas = {name: Three(*numbers, batch_size=batch_size) for name, numbers in sites.items()}
    options = {"rounds": 1, "wire": "fp32", "policy": policy, **options}
    return deploy(Small, datas, lambda: {"callbacks": method()}, **options)


def replies(run):
    return [reply for *_, answer in run.wires.log for reply, _ in answer.get("replies", {}).values()]


def logged(site):
    return [json.loads(line) for line in Path(site, "audit.jsonl").read_text().splitlines()]


def test_by_default_only_masked_values_leave_and_the_model_is_that_of_plain_sums():
    run = real(lambda: [Scaffold()], rounds=2)
    plain = fit(Small(), Three(), callbacks=[Scaffold()], **OPTIONS | {"rounds": 2, "wire": "fp32"})
    assert_same_weights(run.model, plain.model, 1e-5)
    assert (run.summary["protection"], plain.summary["protection"]) == (["secure_sum", "minimum_count"], [])
    assert run.summary["remarks"]["protection"] == "a secure sum; a minimum count of 5"
    sent = [(kind, list(held)) for reply in replies(run) for kind, held in reply.items()]
    assert {kind for kind, names in sent if names != ["masked"]} == {"secure_sum", "scores"}


@pytest.mark.parametrize(
    "names",
    [
        "FedNova FedPer FedAdam",
        "VSNorm FedDyn MOON",
        "FedBN FedSAM Ditto FedProx Rivals",
        "TrainAlone",
    ],
)
@pytest.mark.slow
def test_fedavgs_relatives_need_no_permission(names):
    def method():
        return [FedPer(unseen="mean") if name == "FedPer" else getattr(callbacks, name)() for name in names.split()]

    options = OPTIONS | {"rounds": 1, "wire": "fp32"}
    under, free = (fit(Small(), Three(), callbacks=method(), site_policy=p, **options) for p in (DEFAULT, None))
    assert under.summary["metrics"] == pytest.approx(free.summary["metrics"], abs=0.02)
    assert under.summary["protection"] == ["secure_sum", "minimum_count"]


class Reader(fedcv.Callback):
    def on_reply(self, server, client_id, reply):
        pass


class Plain(fedcv.Summation):
    pass


class Lax(SecureSum):
    def fewest(self, asked):
        return 1


class Late(fedcv.Callback):
    order = 500

    def on_send(self, client, reply):
        pass


@pytest.mark.parametrize(
    ("method", "reveals", "allow"),
    [
        (lambda: [Median()], "each client's own update", "single_replies"),
        (lambda: [Quantize()], "decode each client's own update", "single_replies"),
        (lambda: [Reader()], "whole reply, in on_reply", "single_replies"),
        (lambda: [SecureSum(reveal=("control",))], "each client's own control", "single_replies"),
        (lambda: [Plain()], "is not fedcv's secure sum", "single_replies"),
        (lambda: [Lax()], "is not fedcv's secure sum", "single_replies"),
        (lambda: [SampleDP(11)], "ε above 10", "samples"),
        (lambda: [ClientDP(1, 0.5)], "δ above 0.01", "samples"),
        (lambda: [callbacks.SpectralContrast()], "sums of embeddings", "samples"),
        (lambda: [callbacks.FedDMVC()], "each sample's id", "single_replies,samples"),
        (lambda: [callbacks.SocialLearning()], "may be one sample", "single_replies,samples"),
        (lambda: [SecureSum(), Late()], "after the site's last check", "single_replies,samples"),
    ],
)
def test_a_method_that_needs_more_says_what_it_reveals_and_the_permission_suffices(method, reveals, allow):
    with pytest.raises(Refusal, match=f"{reveals}.* --allow {allow}\\. "):
        protect(method(), DEFAULT)
    assert protect(method(), SitePolicy(allow=tuple(allow.split(","))))


def test_one_sites_refusal_ends_the_run_before_anything_of_its_data_has_left():
    with pytest.raises(Refusal, match="Site b refuses the run: Median would show"):
        real(lambda: [Median()], {"a": LIFTED, "b": DEFAULT, "c": LIFTED})
    assert [entry["message"] for entry in logged("b")] == ["refusal"]


@pytest.mark.slow
def test_a_run_has_the_strictest_policy_and_a_site_refuses_a_weaker_one():
    policies = {"a": LIFTED, "b": SitePolicy(6, ("single_replies",)), "c": SAMPLES}
    assert real(policy=policies).summary["remarks"]["protection"] == "a secure sum; a minimum count of 6"
    for weaker in ({"minimum": 5, "allow": []}, {"minimum": 6, "allow": ["samples"]}):
        with pytest.raises(Refusal, match=r"Site b refuses.* requires single replies and a minimum count of 6"):
            real(policy=policies, forge=lambda site, request, weaker=weaker: request.update(policy=weaker))


def test_a_site_refuses_a_server_that_asks_for_its_update_without_a_secure_sum():
    def unmasked(site, request):
        for _, message, *_ in request["jobs"] if site == "c" and request.get("call") == ["train", 1] else ():
            del message["secure_sum"]

    with pytest.raises(Refusal, match=r"Site c refuses.* update in the exchange train without a secure sum"):
        real(forge=unmasked)
    assert not any(entry.get("exchange") == "train" for entry in logged("c"))


@pytest.mark.parametrize(
    ("call", "message"),
    [(["head", 1], "would send head in the exchange head"), (["train", 2], "round 2, in which this run has none")],
)
def test_a_site_refuses_an_exchange_that_its_method_does_not_have(call, message):
    def forge(site, request):
        if request.get("call") == ["test", 1]:
            request["call"] = call

    with pytest.raises(Refusal, match=message):
        real(lambda: [FedPer(unseen="initial")] * (call[0] == "head"), SINGLE, forge=forge)


class Snoop(fedcv.Callback):
    single_replies = ()

    def __init__(self, kind):
        self.kind = kind

    def on_round_start(self, server):
        server.expect(self.kind, {"first": torch.zeros(6)})

    def on_train_end(self, client):
        client.send(self.kind, {"first": next(client.batches())[0][0]})


@pytest.mark.parametrize("kind", ["record", "steps"])
@pytest.mark.slow
def test_a_kind_of_a_callbacks_own_needs_the_permission_for_samples(kind):
    with pytest.raises(Refusal, match=f"would send {kind} .*fedcv.Query.*--allow samples\\. "):
        real(lambda: [Snoop(kind)])
    assert real(lambda: [Snoop(kind)], SAMPLES).summary["protection"] == ["secure_sum"]


class OneStep(fedcv.Callback):
    def on_sample(self, server):
        server.set_local_work(1, steps=1)


def test_an_update_needs_the_minimum_of_samples_behind_it():
    with pytest.raises(Refusal, match="update of client 1 would come from only 4 of its samples"):
        real(lambda: [OneStep()], batch_size=4)
    real(batch_size=4, local_steps=2)
    assert [entry["samples"] for entry in logged("c") if entry.get("exchange") == "train"][-1] == 8


def test_a_small_site_and_a_lone_site_are_told_so():
    with pytest.raises(Refusal, match=r"Site a refuses.* needs 5 training samples.* client 0 has 4"):
        deploy(Small, {"a": Part(0), "b": Part(1)}, policy=DEFAULT)
    with pytest.raises(Refusal, match=r"Only one site has training data.*--allow single_replies\. "):
        deploy(Small, {"a": Part(1, 2), "b": Part(5)}, policy=DEFAULT)
    with pytest.raises(Refusal, match=r"client 0 has 4.*trainer.site_policy.allow to \[samples\]"):
        fit(site_policy=DEFAULT)
    with pytest.raises(Refusal, match="all samples in one place"):
        fit(data=Three(), site_policy=DEFAULT, pooled=True)
    two = deploy(Small, {"a": Part(1), "b": Part(2)}, policy=DEFAULT, rounds=1)
    assert "each of two sites can work out the other's part" in two.summary["remarks"]["protection"]


@pytest.mark.slow
def test_a_run_resumes_under_another_policy_and_claims_only_what_held_throughout():
    real(lambda: [Scaffold()], SINGLE, run_dir="run")
    run = real(lambda: [Scaffold()], DEFAULT, run_dir="run", rounds=2, ckpt_path="last")
    assert run.summary["protection"] == ["minimum_count"] and any("secure_sum" in reply for reply in replies(run))
    run = real(lambda: [Scaffold()], LIFTED, run_dir="run", rounds=3, ckpt_path="last")
    assert run.summary["protection"] == [] and not any("secure_sum" in reply for reply in replies(run))
    assert_same_weights(run.model, real(lambda: [Scaffold()], LIFTED, rounds=3).model, 1e-4)


@pytest.mark.slow
def test_losing_a_site_and_then_the_server_loses_no_round_and_keeps_scaffolds_invariant():
    def fault(site, request, answer):
        exchange, round = request["call"]
        if (exchange, round) == ("secure_sum/unmask", 4):  # the round's new state is on the sites' disks only
            raise KeyboardInterrupt
        return False if site == "c" and round in (2, 3) else None

    options = {"rounds": 4, "evaluate_every": 4, "run_dir": "run", "quorum": 0.6}
    with pytest.raises(KeyboardInterrupt):
        real(lambda: [Scaffold()], fault=fault, **options)
    before = Path("run/metrics.csv").read_text().splitlines()
    run = real(lambda: [Scaffold()], ckpt_path="last", **options)
    assert [row["replies"] for row in run.history] == [3, 2, 2, 3]
    assert [line.split(",")[1] for line in before[1:]] == [str(row["seconds"]) for row in run.history[:3]]
    assert (
        run.summary["lineage"][0]["sites"]["c"] == [1, 4] and run.summary["remarks"]["absent"] == "c missed rounds 2, 3"
    )

    saved = read_server_state(find_checkpoint(Path("run")))
    stores = [Versions(Path(site, saved["roster"]["run"], "state")) for site in "abc"]
    own = [store.load(i, saved["versions"][i])["control"] for i, store in enumerate(stores)]
    control = saved["server"]["callbacks"][0]["control"]
    mean = {name: sum(n * c[name] for n, c in zip(SIZES, own, strict=True)) / sum(SIZES) for name in control}
    assert max(c.abs().max() for c in control.values()) > 0.01
    torch.testing.assert_close(control, mean, rtol=0, atol=1e-6)


def test_the_server_waits_for_as_many_sites_as_the_secure_sum_needs(monkeypatch):
    seen, ask = [], Dispatcher.ask
    monkeypatch.setattr(Dispatcher, "ask", lambda self, *a, **k: seen.append(self) or ask(self, *a, **k))
    real(quorum=0.1)
    assert seen[0].quorate({"a"}) and not seen[0].quorate({"a", "b"})


def test_a_sites_fingerprint_cannot_be_tested_against_a_guess(monkeypatch):
    def fingerprints():
        return {row[5] for *_, answer in real(policy=LIFTED).wires.log for row in answer.get("holdings", ())}

    first = fingerprints()
    assert fingerprints() == first
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere")
    assert not fingerprints() & first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--allow everything", "--allow must be one of single_replies, samples"),
        ("--minimum_count 4", "must be at least 5"),
        ("--allow samples --minimum_count 9", "not both"),
        ("--config lax.yaml", "A config cannot set allow"),
        ("--allow single_replies --config lax.yaml", "A config cannot set allow"),
        ("--minimum_count 9 --config low.yaml", "A config cannot set minimum_count"),
    ],
)
@pytest.mark.slow
def test_only_the_operator_sets_a_sites_policy(options, message, capsys):
    Path("lax.yaml").write_text("allow: samples"), Path("low.yaml").write_text("minimum_count: 5")
    assert main(f"join --config demo --insecure --name a --address 127.0.0.1:0 {options}".split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_overlay_holds_a_simulation_to_the_policy_in_any_order(capsys):
    start = ["fit", "--config=demo_cluster", "--config=method/site_policy"]
    assert main([*start, "--config=method/h2"]) == 2
    assert "--allow single_replies,samples" in capsys.readouterr().err


def cameras(method, model, trainer=None, **options):
    options = {"feature_frames": 4, "unseen_cameras": 3, "test_subjects": "s2", **options}
    datas = {site: ClipDataModule(path=f"{site}/data", **options) for site in SITES}
    trainer = {
        "server_data": ClipDataModule(**options),
        "policy": DEFAULT,
        "rounds": 2,
        "run_dir": "server",
        **(trainer or {}),
    }
    return deploy(model, datas, lambda: {"callbacks": method()}, **trainer)


def said(run):
    """All that the sites have said besides their replies."""
    return str([answer for *_, answer in run.wires.log if "replies" not in answer])


@pytest.mark.slow
def test_the_name_of_a_class_with_a_few_clips_stays_at_its_site(caplog):
    write_clips(6)
    for site, label in (("north", "seizure"), ("south", "2")):  # the other sites name class 2
        with Path(site, "data/clips.csv").open("a") as manifest:
            np.save(f"{site}/data/rare.npy", np.ones((4, 8)))
            manifest.write(f"\nrare.npy,{SITES.index(site) + 1},{label},s1")
    run = cameras(list, partial(ActionClient, depth=1, width=8), {"rounds": 1})
    assert run.model.classes == list("01234567") and "seizure" not in said(run) and "5 clips of seizure" in caplog.text
    assert sorted(site["holdings"][0][1] for site in offered(run))[-2:] == [29, 35]


def offered(run):
    return [answer for _, request, answer in run.wires.log if request["ask"] == "holdings"]


@pytest.mark.slow
def test_people_are_linked_across_sites_by_pseudonyms_that_need_the_sites_secret(monkeypatch):
    write_clips()
    for path in Path().glob("*/data/clips.csv"):
        path.write_text(re.sub(r"(\d),(\d),s\d", r"\1,person\2,", path.read_text()))

    def run(secret):
        monkeypatch.setattr("tests.deploy.test_protocol.Premises", partial(Premises, shared_secret=secret))
        options = {"feature_frames": 4, "test_subjects": "person6,person7", "batch_size": 8}
        datas = {site: ReIDDataModule(path=f"{site}/data", **options) for site in SITES}
        model = partial(ReIDClient, depth=1, width=8)
        return deploy(model, datas, server_data=ReIDDataModule(**options), policy=DEFAULT, rounds=1)

    one, other = run("one"), run("other")
    assert (
        len(one.model.classes) == 6 and "person" not in said(one) and not {*one.model.classes} & {*other.model.classes}
    )
    with pytest.raises(fedcv.FedCVError, match=r"shared\.secret"):
        run(None)


@pytest.mark.slow
def test_fedcvu_runs_by_default_and_a_cameras_calibration_and_subjects_stay_at_its_site():
    def method():
        return [
            callbacks.Calibrate(),
            callbacks.VSNorm(),
            callbacks.CVAlign(),
            callbacks.SLA(budget=0.9),
            callbacks.LabelsFirst(),
        ]

    write_clips(6)
    model, options = partial(ActionClient, width=8, depth=5), {"calibration": "none", "test_subjects": "s2,s9"}
    run = cameras(method, model=model, **options)
    assert run.summary["protection"] == ["secure_sum", "minimum_count"] and "seen/top1" in run.summary["metrics"]
    assert not re.search(r"s[0-9]\b|\.npy", "".join(Path(site, "audit.jsonl").read_text() for site in SITES))
    whole = ClipDataModule(path="whole", feature_frames=4, unseen_cameras=3, **options | {"test_subjects": "s2"})
    fit(model(), whole, callbacks=method(), site_policy=DEFAULT, rounds=1, run_dir="simulated")
    north, simulated = fedcv.load_model(next(Path("north").glob("2*"))), fedcv.load_model("simulated")
    assert (list(fedcv.load_model("server").cameras), list(north.cameras), list(simulated.cameras)) == (
        [],
        ["1"],
        ["1", "2"],
    )
    clips = [np.load(path) for path in Path("north/data").glob("?[!2].npy")]
    for each in (north, simulated):
        np.testing.assert_allclose(each.cameras["1"]["mean"], np.concatenate(clips).mean(0), atol=2e-3)


@pytest.mark.slow
def test_a_site_answers_only_its_own_methods_queries_and_logs_them():
    def forge(site, request):
        for _, message, *_ in request.get("jobs", ()):
            message.update({"query": {"record": torch.empty(0)}} if "query" in message else {})

    write_clips(6)
    options = {
        "unseen_cameras": None,
        "model": partial(ActionClient, backbone="fixed", random_features=16),
        "trainer": {"phases": [fedcv.Phase(train=False)]},
    }
    cameras(lambda: [callbacks.Ridge()], **options)
    asked = [entry for entry in logged("north") if entry.get("fewest_in_a_row")]
    assert asked and all(e["query"] and e["fewest_in_a_row"] >= 5 and len(e["protection"]) == 2 for e in asked)
    options["trainer"] |= {"forge": forge, "run_dir": None}
    with pytest.raises(Refusal, match=r"Site north refuses.*'record', which is not a query of this run"):
        cameras(lambda: [callbacks.Ridge()], **options)


def test_embeddings_need_the_permission_for_samples(monkeypatch):
    monkeypatch.setitem(SETTINGS, "send_embeddings", True)
    with pytest.raises(Refusal, match=r"each test clip's embedding.*--allow samples\. "):
        real()
