import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fedcv
from callbacks import (
    Consensus,
    FedAdam,
    FederatedKMeans,
    MixedViews,
    MixtureOfExperts,
    Quantize,
    Scaffold,
    SocialLearning,
    SpectralContrast,
)
from fedclust import AutoencoderClient, JoinedClient, MultiViewDataModule, SpectralClient
from fedcv import FedCVError, Phase
from fedcv.testing import check_callback
from tests.helpers import fit, unreliable


def fast_recipe(rounds=8):
    callbacks = [MixedViews(), SpectralContrast(), FederatedKMeans(every=4, starts=2), FedAdam(lr=0.02, epsilon=1e-8)]
    phases = [Phase("contrast", rounds, local_steps=1), Phase("leader", rounds // 2, local_steps=1)]
    return SpectralClient(3, hidden=(16,), dropout=0.2), callbacks, phases


def h2_recipe(epochs=4):
    callbacks = [MixedViews(), Consensus(), FederatedKMeans(), SocialLearning(), MixtureOfExperts(top_k=2)]
    phases = [Phase("pretrain", 1, epochs, in_turn=True), Phase("contrast", 1, epochs), Phase("leader", 2, epochs)]
    return AutoencoderClient(3, (16,), 5, 16, lr=0.02), callbacks, [*phases, Phase("gate", 1, epochs)]


def cluster(recipe, path, more=(), trainer=None, **data):
    torch.manual_seed(0)
    model, callbacks, phases = recipe()
    data = MultiViewDataModule(path, **{"num_clients": 6, **data})
    run = fit(model, data, callbacks=[*callbacks, *more], phases=phases, **{"rounds": None, **(trainer or {})})
    run.data = data
    return run


def assignments(folder):
    with Path(folder, "assignments.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


both = pytest.mark.parametrize("recipe", [fast_recipe, h2_recipe])


@both
def test_it_finds_the_clusters_and_the_exported_model_repeats_them(recipe, npz, blobs):
    run = cluster(recipe, npz, trainer={"run_dir": "run"}, multi_view_fraction=1 / 3)
    found = np.array([int(row["cluster"]) for row in assignments("run")])
    right = sum(np.bincount(blobs[1][found == number]).max() for number in range(3))
    assert run.summary["metrics"]["acc"] == pytest.approx(right / 240) and right > 0.95 * 240

    shares = run.data.shares
    held = {name: np.full_like(view, np.nan) for name, view in zip("abc", blobs[0], strict=True)}
    for share in shares:
        for number in np.flatnonzero(share.present[0]):
            held["abc"[number]][share.rows] = blobs[0][number][share.rows]
    np.savez("held.npz", **held)
    assert (
        fedcv.load_model("run").predict("held.npz")["cluster"]
        == run.model.predict("held.npz")["cluster"]
        == list(found)
    )


def test_a_refresh_keeps_centres_that_are_better_than_its_new_start(npz):
    class Unlucky(FederatedKMeans):
        def _start(self, groups, count, restarts):
            found, self.started = super()._start(groups, count, restarts), hasattr(self, "started")
            return found[[0] * count] if self.started else found

    phases = [Phase("solve", train=False)]
    run = cluster(
        lambda: (JoinedClient(), [MixedViews(), Unlucky(("solve",), steps=1)], phases), npz, multi_view_fraction=1
    )
    assert run.callbacks[1].started and run.summary["metrics"]["acc"] == 1


@pytest.mark.slow
@both
def test_labels_play_no_part(recipe, npz, blobs):
    views = dict(zip("abc", blobs[0], strict=True))
    np.savez("shuffled.npz", **views, y=np.random.default_rng(1).permutation(blobs[1]))
    np.savez("bare.npz", **views)
    runs = [
        cluster(recipe, path, trainer={"run_dir": str(i)}) for i, path in enumerate((npz, "shuffled.npz", "bare.npz"))
    ]
    assert assignments("0") == assignments("1") == assignments("2")
    assert runs[0].summary["metrics"]["acc"] > 0.9 > 0.5 > runs[1].summary["metrics"]["acc"]
    assert set(runs[2].summary["metrics"]) == {"silhouette", "agreement", "balance"}


@pytest.mark.slow
@both
def test_nothing_about_a_single_sample_leaves_a_client(recipe, npz):
    small, large = (cluster(lambda: recipe(2), npz, num_clients=count) for count in (6, 4))

    def shapes(run):
        replies = [sent for sent in run.sent if sent.site == 0 and not sent.exchange.startswith("social")]
        return {
            (kind, name, t.shape) for sent in replies for kind in sent.reply for name, t in sent.reply[kind].items()
        }

    # What a client sends does not grow with its samples, and every sum hides at least three.
    assert {s for s in shapes(small) if "gate" not in s[1]} == {s for s in shapes(large) if "gate" not in s[1]}
    counts = torch.cat([sent.reply["cluster_sums"]["counts"] for sent in small.sent if "cluster_sums" in sent.reply])
    assert counts[counts > 0].min() >= 3


@pytest.mark.slow
def test_scaling_equals_that_of_the_pooled_data(blobs):
    values = blobs[0][0] * [1, 2, 4, 0, 1, 1] + 1e4  # in one unit; test_units has a column in another
    np.savez("offset.npz", a=values, b=blobs[0][1])

    def recipe(equalise):
        model, callbacks, phases = fast_recipe(2)
        return model, [MixedViews(equalise), *callbacks[1:]], phases

    options = {"multi_view_fraction": 1, "size_ratio": 5, "batch_size": 7}
    common, each = (cluster(lambda e=e: recipe(e), "offset.npz", **options).model.scalers[0] for e in (0, 1))
    assert common.mean.tolist() == pytest.approx(values.mean(0))
    assert common.scale.tolist() == pytest.approx([values.var(0).mean() ** 0.5] * 6, rel=1e-4)
    assert each(torch.tensor(values)).var(0, correction=0).tolist() == pytest.approx(
        [1.2, 1.2, 1.2, 0, 1.2, 1.2], abs=1e-3
    )


@pytest.mark.slow
def test_ids_agree_when_each_client_holds_one_cluster_and_centres_are_the_pooled_means(npz):
    run = cluster(lambda: fast_recipe(20), npz, classes_per_client=1, num_clients=3, multi_view_fraction=1)
    assert run.summary["metrics"]["acc"] == 1
    with torch.no_grad():
        embeddings = run.model.embed(next(iter(run.data.train_dataloader())))[0]
    members = F.one_hot((embeddings @ run.model.centres.T).argmax(1)).float()
    torch.testing.assert_close(run.model.centres, F.normalize(members.T @ embeddings, dim=1))


@pytest.mark.slow
def test_a_client_is_sent_and_sends_only_what_its_views_need(npz):
    run = cluster(h2_recipe, npz)
    layers = {
        (sent.round, sent.site): {".".join(name.split(".")[:3]) for name in sent.reply["update"]}
        for sent in run.trained()
    }
    assert layers[1, 4] == {"joint.encoders.1", "joint.decoders.1"}
    assert layers[2, 4] == {f"single.1.{kind}" for kind in ("encoders", "decoders", "inputs", "common")}
    assert {"single.2.encoders", "joint.heads.0"} <= layers[2, 0] and "single.2.decoders" not in layers[2, 0]
    assert all(name.startswith("mixture.") for site in range(6) for name in layers[5, site])
    assert not any(
        "scalers.0" in name for sent in run.sent if sent.site == 4 for name in sent.message.get("buffers", ())
    )

    # The experts are metered: all six reach each client, in BF16.
    values = sum(tensor.numel() for expert in run.model.experts.values() for tensor in expert.values())
    assert run.summary["bytes_by_kind"]["down/experts"] == 2 * values and len(run.model.experts) == 6
    assert run.state(4)["said"]["usable"][0].tolist() == [True, True, True, False, True, False]


@pytest.mark.slow
def test_global_models_are_weighted_by_mutual_information(npz):
    def recipe():
        model, callbacks, _ = h2_recipe()
        return model, callbacks[:3], [Phase("contrast", 2, 10)]

    run, name = cluster(recipe, npz, trainer={"wire": "fp32"}), "single.0.common.bias"
    senders = [sent for sent in run.trained(2) if name in sent.reply["update"]]
    weights = torch.stack([sent.reply["information"]["value"] for sent in senders]).clamp(min=1e-3)
    step = weights @ torch.stack([sent.reply["update"][name] for sent in senders]) / weights.sum()
    assert [sent.site for sent in senders] == [0, 1, 2, 3] and weights[0] > weights[3]
    torch.testing.assert_close(run.model.get_parameter(name), senders[0].message["weights"][name] + step)


@pytest.mark.slow
def test_social_learning_blends_the_layers_that_both_train(npz):
    def recipe():
        model, callbacks, phases = h2_recipe()
        return model, callbacks[:4], [phases[1], Phase("leader", 1, 10)]

    run = cluster(recipe, npz, trainer={"wire": "fp32"})

    def trained(site):
        sent, start = run.trained(2)[site], "joint." if site < 3 else f"single.{site - 3}."
        changes = {name: change for name, change in sent.reply["update"].items() if name.startswith(start)}
        return {name.removeprefix(start): sent.message["weights"][name] + change for name, change in changes.items()}

    pairs = SocialLearning.pair({sent.site: sent.reply["standing"] for sent in run.trained(2)})
    leaders = {follower: leader for leader, followers in pairs.items() for follower in followers}
    assert leaders
    for site in range(6):
        own, other = trained(site), trained(leaders.get(site, site))
        expected = {name: value + 0.2 * (other.get(name, value) - value) for name, value in own.items()}
        torch.testing.assert_close(run.state(site)["expert"], expected)


@pytest.mark.long
@pytest.mark.parametrize("recipe", [lambda: fast_recipe(2), lambda: h2_recipe(1)])
def test_the_callbacks_resume_and_keep_to_messages(recipe, npz):
    model, callbacks, phases = recipe()
    data = MultiViewDataModule(npz, num_clients=4, batch_size=60)
    check_callback(
        *callbacks, model=model, datamodule=data, phases=phases, rounds=sum(phase.rounds for phase in phases)
    )


@pytest.mark.slow
@both
def test_lost_replies_and_bf16(recipe, npz):
    def tamper(sent):
        return unreliable(sent) if sent.round > 1 else None

    assert cluster(recipe, npz, trainer={"tamper": tamper, "precision": "bf16-mixed"}).summary["metrics"]["acc"] > 0.85


@pytest.mark.long
@both
@pytest.mark.parametrize(
    "options",
    [
        {"client_views": [["a", "b"], ["b", "c"], ["c"]]},
        {"views": "a"},
        {"trainer": {"pooled": True}, "batch_size": 40},
        {"more": [Quantize()]},
    ],
)
def test_other_set_ups(recipe, options, npz):
    assert cluster(recipe, npz, **options).summary["metrics"]["acc"] > 0.85


@pytest.mark.slow
def test_without_the_experts_a_run_is_the_same_until_the_gate_phase(npz):
    def without():
        model, callbacks, phases = h2_recipe(1)
        return model, callbacks[:-1], phases[:-1]

    whole, short = (cluster(recipe, npz) for recipe in (lambda: h2_recipe(1), without))
    assert whole.history[3] | {"seconds": 0} == short.history[3] | {"seconds": 0}


@pytest.mark.slow
def test_a_finished_run_can_be_given_more_rounds(npz):
    before = cluster(h2_recipe, npz, trainer={"run_dir": "run"})
    after = cluster(h2_recipe, npz, trainer={"run_dir": "run", "rounds": 7, "ckpt_path": "last"})
    assert after.summary["bytes_by_kind"]["down/experts"] == 2 * before.summary["bytes_by_kind"]["down/experts"]
    assert after.summary["metrics"]["acc"] > 0.9


@pytest.mark.slow
def test_the_supervised_mode_is_marked_and_scored_on_held_out_samples(npz, blobs):
    run = cluster(h2_recipe, npz, trainer={"run_dir": "run"}, supervised=True, held_out=0.25)
    assert all(name.startswith("supervised/") for name in json.loads(Path("run/summary.json").read_text())["metrics"])
    held = [row for row in assignments("run") if row["supervised"] == "held out"]
    right = [int(row["cluster"]) == blobs[1][int(row["id"])] for row in held]  # with no matching: these are classes
    assert len(held) == 60 and run.summary["metrics"]["supervised/acc"] == pytest.approx(np.mean(right))
    assert (run.state(0)["moe"]["targets"] < 0).sum() == 10


def test_mistakes(npz, blobs):
    np.savez("bare.npz", a=blobs[0][0], b=blobs[0][1])
    _, callbacks, phases = fast_recipe()
    cases = {
        "set --model.num_clusters": lambda: cluster(lambda: (SpectralClient(), callbacks, phases), "bare.npz"),
        "too few for 100 clusters": lambda: cluster(lambda: (SpectralClient(100), callbacks, phases), npz),
        "needs scaled views, cluster centres": lambda: cluster(lambda: (SpectralClient(), [], phases), npz),
        "contrast, leader": lambda: cluster(lambda: (SpectralClient(), callbacks, None), npz),
        "train the whole model": lambda: cluster(fast_recipe, npz, [Scaffold()]),
        "needs labels": lambda: cluster(h2_recipe, "bare.npz", supervised=True),
        "from every sample's label": lambda: cluster(fast_recipe, "bare.npz", dirichlet_alpha=1),
    }
    for cause, attempt in cases.items():
        with pytest.raises(FedCVError, match=cause):
            attempt()
