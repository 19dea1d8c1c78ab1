"""The server and the sites in one process, joined by a channel that carries bytes and can lose or spoil them."""

import json
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from callbacks import (
    SLA,
    CVAlign,
    Ditto,
    FedAdam,
    FedNova,
    FedPer,
    FedSAM,
    Quantize,
    Rivals,
    Scaffold,
    TrainAlone,
    VSNorm,
)
from fedclust import MultiViewDataModule
from fedcv import FedCVError
from fedcv.cli import main
from fedcv.data.policy import PERMISSIONS, Refusal, SitePolicy
from fedcv.deploy.dispatcher import Dispatcher
from fedcv.deploy.envelope import seal, unseal
from fedcv.deploy.host import Host, Mismatch
from fedcv.deploy.premises import Premises
from fedcv.deploy.remote import Deployment
from fedcv.testing.toy import ToyData, ToyModel
from fedcv.video import ActionClient, ClipDataModule, ReIDClient, ReIDDataModule
from tests.clust.test_federation import h2_recipe
from tests.deploy.sites import SITES, weights, write_clips, write_views
from tests.engine.extensions import PHASES, every_extension
from tests.helpers import assert_same_weights, fit, shallow

OPTIONS = {"rounds": 5, "seed": 0, "accelerator": "cpu", "enable_progress_bar": False}
SETTINGS = {"send_embeddings": False}
LIFTED = SitePolicy(allow=PERMISSIONS)


class Wires:
    """``fault(site, request, answer)`` may return other bytes, or False to lose the answer.

    ``forge(site, request)`` may edit a request, as a server that does not keep to its config would.
    """

    def __init__(self, hosts, fault, forge=None):
        self._forge = forge or (lambda site, request: None)
        self.hosts, self.sites, self._fault, self._posted, self.log = hosts, list(hosts), fault, {}, []

    def post(self, site, request):
        self._posted[site] = request

    def collect(self):
        answers, posted, self._posted = {}, self._posted, {}
        for site, sealed in posted.items():
            request = unseal(sealed)
            self._forge(site, request)
            try:
                answer = self.hosts[site].answer(request)
            except Refusal as refusal:
                answer = self.hosts[site].farewell(refusal)
            self.log.append((site, request, answer))
            spoilt = self._fault(site, request, answer) if self._fault and "replies" in answer else None
            if spoilt is not False:
                answers[site] = spoilt or seal(answer)
        return answers


def deploy(
    model,
    datas,
    make_options=dict,
    fault=None,
    server_data=None,
    quorum=0.5,
    ckpt_path=None,
    *,
    policy=LIFTED,
    forge=None,
    seeded=False,
    **options,
):
    """``model`` and ``make_options`` are called for each party, so that none shares an object with another.

    ``policy`` is that of all sites, or a dict by site. ``SitePolicy()`` is the command's default.
    ``seeded`` fixes the secret from which each site draws the weights of its records.
    """

    def party():
        torch.manual_seed(0)
        return model(), fedcv.Trainer(**{**OPTIONS, **make_options(), **options})

    hosts = {}
    for site, data in datas.items():
        own, trainer = party()
        rules = policy[site] if isinstance(policy, dict) else policy
        if seeded:
            Path(site).mkdir(exist_ok=True)
            Path(site, ".salt").write_text(site)
        premises = Premises(site, Path(site), rules)
        hosts[site] = Host(premises, own, data, trainer.callbacks, trainer.plan, trainer.fabric, SETTINGS)
    own, trainer = party()
    trainer.model, trainer.wires = own, Wires(hosts, fault, forge)
    federate = partial(Deployment, Dispatcher(trainer.wires, 0.05, quorum), SETTINGS)
    trainer.summary = trainer.fit_with(federate, own, server_data or fedcv.FederatedDataModule(), ckpt_path)
    return trainer


class Part(ToyData):
    def __init__(self, *numbers):
        super().__init__()
        self._numbers = numbers

    def sites(self):
        return [site for number, site in enumerate(super().sites()) if number in self._numbers]


class Small(ToyModel):
    def __init__(self):
        super().__init__()
        shallow(self)


def parts():
    return {"a": Part(3, 0), "b": Part(1, 4), "c": Part(2), "d": Part(5)}


def everything():
    methods = [VSNorm(), CVAlign(), SLA(budget=0.9, staleness=1), Scaffold(), FedAdam(), Quantize()]
    return {"callbacks": methods, "rounds": 4}


def training(request, *rounds):
    return request["call"][0] == "train" and request["call"][1] in rounds


def test_a_late_site_catches_up_on_gated_blocks_as_a_simulated_one_does(caplog, capsys):
    options = {"evaluate_every": 5, "wire": "fp32"}

    def gated():
        return {"callbacks": [SLA(staleness=1, weak_weight=0), Scaffold(), Quantize()]}

    run = deploy(ToyModel, parts(), gated, lambda s, r, a: False if s == "b" and training(r, 2, 3) else None, **options)
    lost = fit(tamper=lambda sent: not (sent.site in (1, 4) and sent.round in (2, 3)), **OPTIONS, **gated(), **options)
    assert [row["replies"] for row in run.history] == [5, 3, 3, 5, 5]
    assert 0 in [value for name, value in run.history[3].items() if name.startswith("sla/weight")]
    assert_same_weights(run.model, lost.model)
    assert run.summary["metrics"] == lost.summary["metrics"]
    assert "Site b has not answered" in caplog.text and "Site b is back." in capsys.readouterr().err


@pytest.mark.slow
def test_a_round_waits_for_its_quorum_and_a_site_that_stays_away_costs_one_time_out_and_no_bytes(monkeypatch):
    class Waited(Exception):
        pass

    def say(text):
        if "too few sites" in text:
            raise Waited(text)

    def gone(site, request, answer):
        if site == "c" and training(request, 2):
            monkeypatch.setattr(Wires, "post", lambda self, s, r: s == "c" or self._posted.update({s: r}))
            return False
        return None

    post, run = Wires.post, deploy(Small, parts(), fault=gone, quorum=0.6)
    assert [row["replies"] for row in run.history] == [5, 4, 4, 4, 4]
    whole = run.history[0]["bytes_per_client"]
    assert run.history[3]["bytes_per_client"] - run.history[2]["bytes_per_client"] == pytest.approx(0.8 * whole, 0.01)
    lapses = {"absent": "c missed rounds 2, 3, 4, 5", "missing": "the last scores lack those of c"}
    assert run.summary["remarks"] == lapses | {"protection": "none"}

    monkeypatch.setattr(Wires, "post", post)
    monkeypatch.setattr("fedcv.deploy.dispatcher.say", say)
    with pytest.raises(Waited, match="Waiting for c"):
        deploy(Small, parts(), fault=gone, quorum=0.7)


THREE_ROUNDS = {"rounds": 3, "evaluate_every": 3}


@cache
def without_one_reply():
    options = {"callbacks": [Scaffold()], "tamper": lambda sent: (sent.site, sent.round) != (2, 2)}
    return fit(Small(), **OPTIONS | THREE_ROUNDS | options).model


def spoil(how):
    def fault(site, request, answer):
        if site != "c" or not training(request, 2):
            return None
        reply = answer["replies"][2][0]
        return how(reply, answer)

    return fault


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "logged"),
    [
        (
            lambda reply, _: reply["update"].update({"head.bias": torch.full((3,), torch.nan)}),
            "head.bias is not finite",
        ),
        (lambda reply, _: reply["update"].update({"head.bias": torch.zeros(4)}), "has shape (4,), not (3,)"),
        (lambda reply, _: reply["control"].update({"head.bias": "text"}), "it cannot be read"),
        (lambda reply, _: reply["scores"].update({"7": torch.zeros(2)}), "scores holds 7"),
        (lambda reply, _: reply["scores"].update({'["x"]': torch.zeros(3)}), "scores x has shape (3,)"),
        (lambda _, answer: answer.update(replies=None), "it cannot be read"),
        (lambda _, answer: seal(answer)[:-9], "it cannot be read"),
    ],
)
def test_a_bad_reply_is_dropped_and_logged_and_its_state_does_not_count(how, logged, caplog):
    run = deploy(Small, parts(), lambda: {"callbacks": [Scaffold()]}, spoil(how), **THREE_ROUNDS)
    assert "Round 2: dropped the train reply of client 2: " in caplog.text and logged in caplog.text
    assert_same_weights(run.model, without_one_reply())


@pytest.mark.slow
def test_a_restart_in_mid_round_gives_the_unbroken_result_and_sites_keep_few_versions():
    def interrupt(site, request, answer):
        if site == "b" and request["call"] == ["norms", 3]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deploy(Small, parts(), everything, interrupt, run_dir="run")
    with pytest.raises(FedCVError, match="began with the site c, which is no longer"):
        deploy(Small, {"a": Part(3, 0)} | {s: parts()[s] for s in "bd"}, everything, run_dir="run", ckpt_path="last")
    with pytest.raises(Mismatch, match=r"not what it was when the run began \(newcomer\)"):
        deploy(Small, parts() | {"c": Part(2, 5)}, everything, run_dir="run", ckpt_path="last")
    Path("c").rename("moved")
    with pytest.raises(Mismatch, match="or it has been started in another folder"):
        deploy(Small, parts(), everything, run_dir="run", ckpt_path="last")
    Path("c/.salt").write_bytes(Path("moved/.salt").read_bytes())
    with pytest.raises(FedCVError, match="lacks the state that the server's run continues from"):
        deploy(Small, parts(), everything, run_dir="run", ckpt_path="last")
    Path("c").rename("empty"), Path("moved").rename("c")
    with pytest.raises(FedCVError, match=r"different sites: real \(fedcv serve\) then, simulated"):
        fit(Small(), ckpt_path="last", run_dir="run", **OPTIONS | everything())

    run, unbroken = (
        deploy(Small, parts(), everything, run_dir="run", ckpt_path="last"),
        fit(Small(), **OPTIONS | everything()),
    )
    assert_same_weights(run.model, unbroken.model)
    assert run.summary["bytes_by_kind"] == unbroken.summary["bytes_by_kind"]
    assert 1 <= len(list(Path("c").glob("*/state/*"))) <= 3


@pytest.mark.slow
def test_a_site_that_only_scores_can_be_added_at_a_restart():
    deploy(Small, {site: parts()[site] for site in "abc"}, rounds=1, run_dir="run")
    run = deploy(Small, parts(), rounds=2, run_dir="run", ckpt_path="last")
    assert run.summary["metrics"] == fit(Small(), **OPTIONS | {"rounds": 2}).summary["metrics"]


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def training_step(self, batch, _):
        return (self.linear(batch[0]) - batch[1]).square().mean()

    def test_step(self, batch, _):
        self.log("error", self.training_step(batch, 0))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


class Points(LightningDataModule):
    def __init__(self, low=None):
        super().__init__()
        self.low = low

    def setup(self, stage):
        x = torch.linspace(self.low, self.low + 1, 8)[:, None]
        self.points = TensorDataset(x, 2 * x - 1)

    def train_dataloader(self):
        return DataLoader(self.points, 4)

    test_dataloader = train_dataloader


def test_an_ordinary_module_runs_with_one_client_a_site_and_the_server_never_sets_its_data_up():
    run = deploy(Line, {"a": Points(-1), "b": Points(0)}, server_data=Points(), rounds=15, wire="fp32")
    assert [run.model.linear.weight.item(), run.model.linear.bias.item()] == pytest.approx([2, -1], abs=0.02)
    assert run.summary["metrics"]["error"] < 1e-3


@pytest.mark.slow
def test_h2_with_its_turns_and_experts_matches_the_simulation():
    write_views()

    def recipe():
        _, callbacks, phases = h2_recipe(2)
        return {"callbacks": callbacks, "phases": phases, "rounds": None}

    datas = {site: MultiViewDataModule(f"{site}/data") for site in SITES}
    run = deploy(lambda: h2_recipe(2)[0], datas, recipe, server_data=MultiViewDataModule(), run_dir="server")
    simulated = fit(h2_recipe(2)[0], MultiViewDataModule("whole"), **{**OPTIONS, **recipe()}, run_dir="simulated")
    homes = [next(Path(site).glob("2*")) for site in SITES]
    for folder in ("server", *homes):
        torch.testing.assert_close(weights(folder), weights("simulated"), rtol=0, atol=1e-6)
    assert run.summary["metrics"] and run.summary["metrics"] == pytest.approx(simulated.summary["metrics"], abs=1e-6)
    assert run.summary["bytes_by_kind"] == simulated.summary["bytes_by_kind"] and not run.summary["protection"]
    assigned = {row for home in homes for row in (home / "assignments.csv").read_text().splitlines()}
    assert assigned == set(Path("simulated/assignments.csv").read_text().splitlines())
    assert not Path("server/assignments.csv").exists()


def cameras(kind=ClipDataModule, model=ActionClient, rounds=1, **options):
    options = {"feature_frames": 4, "unseen_cameras": 3, "test_subjects": "s2", **options}
    datas = {site: kind(path=f"{site}/data", **options) for site in SITES}
    return deploy(partial(model, width=8, depth=1), datas, server_data=kind(**options), rounds=rounds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "options"),
    [
        (ClipDataModule, ActionClient, {"test_subjects": "s2", "num_clients": 3}),
        (ReIDDataModule, ReIDClient, {"test_subjects": "4-7", "batch_size": 8}),
    ],
)
def test_cameras_under_fedcvu_end_where_the_simulation_does(kind, model, options, monkeypatch):
    def fedcvu():
        return {"callbacks": [VSNorm(), CVAlign(), SLA(budget=0.9, staleness=1)], "rounds": 3}

    def data(path=None):
        return kind(path=path, feature_frames=4, unseen_cameras=3, **options)

    write_clips()
    monkeypatch.setitem(SETTINGS, "send_embeddings", kind is ReIDDataModule)
    run = deploy(partial(model, width=8, depth=5), {s: data(f"{s}/data") for s in SITES}, fedcvu, server_data=data())
    simulated = fit(model(width=8, depth=5), data("whole"), **OPTIONS | fedcvu())
    assert_same_weights(run.model, simulated.model, 1e-6)
    assert run.summary["metrics"] and run.summary["metrics"] == pytest.approx(simulated.summary["metrics"], abs=1e-6)
    assert run.summary["bytes_by_kind"] == simulated.summary["bytes_by_kind"]


def test_embeddings_stay_at_the_sites_unless_they_are_asked_for():
    write_clips()
    run = cameras(ReIDDataModule, ReIDClient, test_subjects="4-7")
    assert not run.summary["metrics"] and "--send_embeddings" in run.summary["remarks"]["embeddings"]
    scoring = [
        answer for _, request, answer in run.wires.log if request.get("call") == ["test", 1] and "replies" in answer
    ]
    assert len(scoring) == 3 and all(reply == {"scores": {}} for a in scoring for reply, _ in a["replies"].values())
    told = json.dumps([answer for _, request, answer in run.wires.log if request["ask"] in ("offer", "holdings")])
    assert ".npy" not in told and '"5"' not in told and '"0"' in told


def test_a_site_without_labels_trains_on_the_classes_of_the_others():
    write_clips()
    run = cameras(unlabelled_cameras=2)
    assert run.model.description["unlabelled"] and run.model.classes == list("01234567")
    assert run.history[0]["train/loss/contrastive"] > 0


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"unseen_cameras": [3, 9]}, "data.unseen_cameras names 9, which no site has"),
        (None, {"test_subjects": "s2,s7"}, "data.test_subjects names s7, which no site has"),
        (None, {"test_subjects": None}, "must agree on who is held out"),
        (None, {"unseen_cameras": "1-3"}, "No site has a clip to train on"),
        (None, {"num_clients": 99}, "there are only 21 training clips"),
        (None, {"unlabelled_cameras": [1, 2]}, "No training clip has a label"),
        (("south", ".npy,2,", ".npy,1,"), {}, "north and south both have a camera 1"),
        (("south", ",7,s", ",7.0,s"), {}, "label is '7' at north and '7.0' at south"),
    ],
)
def test_cameras_that_cannot_agree_are_told_why(change, options, message):
    write_clips()
    if change:
        edit(f"{change[0]}/data/clips.csv", *change[1:])
    with pytest.raises(FedCVError, match=message):
        cameras(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("north/data/a.csv").unlink(), "No sample at any site links the views b and a"),
        (lambda: edit("south/data/b.csv", "id,p,q,r", "id,p,q,s"), "b lacks the column r"),
        (
            lambda: edit("south/data/b.csv", "id,p,q,r", "id,p,q,label"),
            "View b has 3 features at north, and 2 at south",
        ),
    ],
)
def test_views_that_cannot_agree_are_told_why(change, message):
    write_views()
    Path("south/data/labels.csv").unlink()
    change()
    datas = {site: MultiViewDataModule(f"{site}/data") for site in SITES}
    with pytest.raises(FedCVError, match=message):
        deploy(
            lambda: h2_recipe(1)[0], datas, lambda: {"callbacks": h2_recipe(1)[1]}, server_data=MultiViewDataModule()
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --config demo --address 127.0.0.1:0", "A plain connection needs --insecure"),
        ("serve --config demo --keys k/server", "--address must be a host and a port"),
        ("serve --config demo --address 127.0.0.1:0 --keys k/a", "has no server.crt"),
        ("serve --config demo --address 127.0.0.1:0 --insecure", "--insecure needs --sites"),
        ("serve --config demo --address 127.0.0.1:0 --keys k/server --quorum 2", "--quorum must be above 0"),
        ("serve --config demo --config method/centralized --address 127.0.0.1:0", "needs all data in one place"),
        ("join --config demo --address 127.0.0.1:0 --keys k/server", "must hold ca.crt and one NAME.key"),
        ("join --config demo --address 127.0.0.1:0 --keys k/b", "is not an ECDSA key"),
        ("join --config demo --address 127.0.0.1:0 --insecure --name ../up", "cannot be a site's name"),
        ("keys k --sites a", "already has a key for a"),
        ("keys k --host other --sites c", "already has a certificate"),
        ("keys new --sites c", "--host is not set"),
        ("keys new --host example.org:9092", "Give no port"),
    ],
)
def test_mistakes_in_the_commands(arguments, message, capsys):
    assert main(["keys", "k", "--host", "127.0.0.1", "--sites", "a"]) == main(["keys", "k", "--sites", "b"]) == 0
    assert Path("k/a/a.key").stat().st_mode & 0o077 == 0
    Path("k/b/b.key").write_text("no key")
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("runs/*"))


def test_a_missing_flower_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flwr", None)
    monkeypatch.delitem(sys.modules, "fedcv.deploy.flower")
    assert main(["keys", "k", "--host", "127.0.0.1"]) == 2
    assert "pip install 'fedcv[flower]'" in capsys.readouterr().err


@pytest.mark.slow
def test_every_extension_point_works_on_real_sites_as_in_a_simulation():
    options = {"phases": PHASES, "rounds": 4, "participation": 0.6}
    run = deploy(ToyModel, parts(), lambda: {"callbacks": every_extension()}, **options)
    simulated = fit(callbacks=every_extension(), **OPTIONS | options)
    assert_same_weights(run.model, simulated.model)
    assert all(run.summary[key] == simulated.summary[key] for key in ("metrics", "bytes_by_kind"))


@pytest.mark.slow
def test_a_site_trains_on_the_servers_frozen_tensors_whatever_its_own_were():
    shifts = iter([1, 0, 0, 4, 0, 0])

    def model():
        (made := ToyModel()).stem[0].requires_grad_(False).weight.add_(next(shifts))
        return made

    run = deploy(model, parts(), rounds=2, run_dir="server")
    assert_same_weights(run.model, fit(model(), **OPTIONS | {"rounds": 2}).model)
    sent = [(site, name) for site, request, _ in run.wires.log for name in request.get("frozen", ())]
    assert sent == [("a", "stem.0.weight"), ("d", "stem.0.weight")]
    assert run.summary["bytes_by_kind"]["down/frozen_weights"] == run.model.stem[0].weight.nbytes / 5
    assert not any("stem.0.weight" in request.get("weights", ()) for _, request, _ in run.wires.log)
    for site in "ab":
        assert_same_weights(run.model, fedcv.load_model(next(Path(site).glob("2*")), ToyModel))


@pytest.mark.slow
@pytest.mark.parametrize("method", [FedPer, Ditto, FedSAM, FedNova, Rivals, TrainAlone])
def test_the_personal_baselines_give_a_simulations_results_and_each_site_has_its_clients_models(method):
    run = deploy(Small, parts(), lambda: {"callbacks": [method()]}, rounds=2, run_dir="server")
    simulated = fit(Small(), callbacks=[method()], **OPTIONS | {"rounds": 2}, run_dir="simulated")
    assert_same_weights(run.model, simulated.model)
    for key in ("metrics", "by_client", "personal"):
        assert run.summary[key] == simulated.summary[key]
    (folder,) = Path("b").glob("2*")
    assert_same_weights(*(fedcv.load_model(path, Small, "client 4") for path in (folder, "simulated")))
