"""FedCVU's equations, with hand-worked values. Equation 5 is in test_losses.py."""

import math
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, tensor
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from callbacks import SLA, CVAlign, VSNorm
from callbacks.sla.budget import allow, fill
from callbacks.sla.signatures import CountSketch, agreement_and_salience, signature
from callbacks.support.blocks import find_blocks
from fedcv import FedCVError
from fedcv.run.configs import find_config, read_configs
from fedcv.testing.toy import ToyModel
from fedcv.video import ReIDClient
from fedcv.video.models.transformer import VideoTransformer
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit


class Rows(fedcv.FederatedDataModule):
    """Each client has one batch of (values, labels), and is tested on the value 4. So is a site that does not train."""

    def __init__(self, *clients):
        super().__init__()
        self.clients = clients

    def sites(self):
        probe = [(tensor([[4.0]]), tensor([0]))]
        sites = [
            fedcv.Site(str(i), DataLoader(TensorDataset(tensor(x), tensor(y)), 99), len(y), None, probe, (str(i),))
            for i, (x, y) in enumerate(self.clients)
        ]
        return [*sites, fedcv.Site("new", test=probe, groups=("new",))]


class OneNorm(Quadratic):
    """One step at rate 0.1 adds 0.1 × the mean label to the shift, and leaves the scale at 1."""

    def __init__(self):
        super().__init__()
        self.layer = nn.BatchNorm1d(1, momentum=1.0, eps=1e-12)

    def training_step(self, batch, batch_idx):
        return -(self.layer(batch[0]).mean() * batch[1].float().mean())

    def test_step(self, batch, batch_idx):
        self.log("output", self.layer(batch[0]).sum())


TWO_CAMERAS = Rows(([[0.0], [2.0]], [10, 10]), ([[4.0], [4.0], [4.0], [8.0], [8.0], [8.0]], [30] * 6))


def test_equation_3_each_client_normalises_with_its_own_values():
    # (mean, unbiased variance, shift) are (1, 2, 1) and (6, 4.8, 3). Weighted 2 : 6 they are (4.75, 4.1, 2.5).
    scores = fit(OneNorm(), TWO_CAMERAS, rounds=1, callbacks=[VSNorm()]).summary["metrics"]
    expected = {"0": 3 / math.sqrt(2) + 1, "1": -2 / math.sqrt(4.8) + 3, "new": -0.75 / math.sqrt(4.1) + 2.5}
    assert scores == pytest.approx({f"{site}/output": value for site, value in expected.items()})


def test_with_initial_norms_for_unseen_cameras_no_norm_leaves_a_client():
    run = fit(OneNorm(), TWO_CAMERAS, callbacks=[VSNorm(unseen="initial")])
    assert run.summary["metrics"]["new/output"] == 4
    assert not [name for sent in run.sent for part in sent.reply.values() for name in part if "layer" in name]


def test_frozen_norms_still_track_statistics():
    scores = fit(OneNorm(), TWO_CAMERAS, callbacks=[VSNorm(frozen=True)]).summary["metrics"]
    assert scores["0/output"] == pytest.approx(3 / math.sqrt(2))


def test_norms_are_chosen_by_type_and_not_by_name():
    class Custom(nn.Linear):
        pass

    model = Quadratic()
    model.a, model.b, model.c, model.d = nn.BatchNorm3d(1), nn.LayerNorm(1), nn.GroupNorm(1, 1), nn.RMSNorm(1)
    model.e, model.batch_norm = Custom(1, 1), nn.Linear(1, 1)
    sent = fit(model, Quadratics([1]), callbacks=[VSNorm(extra_types=[Custom])]).trained()[-1]
    assert set(sent.message["weights"]) == set(sent.reply["update"]) == {"w", "batch_norm.weight", "batch_norm.bias"}
    with pytest.raises(FedCVError, match="plain FedAvg"):
        fit(Quadratic(), Quadratics([1]), callbacks=[VSNorm()])


class Scaled(Quadratic):
    """Embeds x as x times the round, and has a constant cross-entropy."""

    num_classes, embedding_dim = 3, 2

    def embed(self, batch):
        return batch[0] * self.trainer.round, batch[1]

    def training_step(self, batch, batch_idx):
        return 0 * self.w.sum() + 0.25


def test_equation_4_prototypes_follow_class_means_across_clients():
    data = Rows(([[1.0, 0.0], [3.0, 0.0], [0.0, 2.0]], [0, 0, 1]), ([[8.0, 3.0], [9.0, 9.0]], [0, -1]))
    align = CVAlign(momentum=0.75)
    run = fit(Scaled(), data, callbacks=[align])
    means = tensor([[4.0, 1.0], [0.0, 2.0], [0.0, 0.0]])
    assert torch.equal(run.trained(2)[0].message["prototypes"]["values"].float(), means)  # the first mean sets them
    assert torch.equal(align.prototypes, 0.75 * means + 0.25 * 2 * means)
    assert align.known.tolist() == [True, True, False]

    fit(Scaled(), data, callbacks=[align], tamper=lambda sent: (sent.round, sent.site) != (2, 0))
    assert align.prototypes.tolist() == [[0.75 * 4 + 0.25 * 16, 0.75 * 1 + 0.25 * 6], [0, 2], [0, 0]]


def test_equation_6_the_loss_is_the_sum_of_both_terms():
    run = fit(Scaled(), Rows(([[1.0, 0.0], [0.0, 1.0]], [0, 1])), callbacks=[CVAlign(temperature=0.5)])
    assert [row["train/loss"] for row in run.history] == pytest.approx([0.25, 0.25 + math.log(1 + math.exp(-2))])


def test_the_term_rises_over_the_warm_up():
    data, whole = Rows(([[1.0, 0.0], [0.0, 1.0]], [0, 1])), math.log(1 + math.exp(-2))
    run = fit(Scaled(), data, rounds=4, callbacks=[CVAlign(temperature=0.5, warmup_rounds=2)])
    assert [row["train/loss"] - 0.25 for row in run.history] == pytest.approx([0, whole / 2, whole, whole], abs=1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ParameterList([torch.zeros(2)])


class Stack(Quadratic):
    """Blocks of two numbers, with a constant gradient: each round moves them by the client's target."""

    def __init__(self, depth):
        super().__init__(lr=1)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def training_step(self, batch, batch_idx):
        return -(torch.cat([block.inner[0] for block in self.blocks]) * batch[1][0]).sum()

    def values(self):
        return [block.inner[0].tolist() for block in self.blocks]


# Blocks 0 to 3 have agreement 1, 0.6, 0 and −1 between the two clients.
MOVES = Quadratics([[3, 4, 3, 4, 2, 0, 1, 0], [6, 8, 10, 0, 0, 2, -1, 0]], sizes=[1, 3])


def one_block(**options):
    """In FP32, a budget of one block."""
    return SLA(**{"budget": "8B", "mandatory": 0, "weak_weight": 0, **options})


def test_equations_7_and_8_signatures():
    signatures = fit(Stack(4), MOVES, callbacks=[one_block()], wire="fp32").trained(1)[0].reply["signatures"]
    assert signatures["blocks.1"].tolist() == pytest.approx([0.6, 0.8, 3, 4, 1])  # ĝ, r ĝ with r = 5, and ‖ĝ‖²


def test_equations_9_and_10_agreement_and_salience():
    fit(Stack(4), MOVES, callbacks=[sla := one_block()], wire="fp32")
    assert list(sla.agreement.values()) == pytest.approx([1, 0.6, 0, -1], abs=1e-6)
    assert list(sla.salience.values()) == pytest.approx([7.5, math.hypot(6.5, 2), math.sqrt(2), 0], abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_the_streamed_agreement_is_the_mean_over_pairs(seed):
    directions = nn.functional.normalize(torch.randn(3 + seed, 7, generator=torch.Generator().manual_seed(seed)))
    directions[0] = 0  # a block that did not move
    total = sum(signature(direction, direction) for direction in directions)
    pairs = [float(a @ b) for a, b in combinations(directions, 2)]
    assert agreement_and_salience(total, len(directions))[0] == pytest.approx(sum(pairs) / len(pairs), abs=1e-6)


def test_the_sketch_is_linear_shared_and_keeps_inner_products():
    common, a, b = torch.randn(3, 100_000, generator=torch.Generator().manual_seed(1))
    a, b = a + 0.5 * common + 0.1, b + 0.5 * common + 0.1
    here, there = CountSketch(4096), CountSketch(4096)
    torch.testing.assert_close(here(a + b, 0), here(a, 0) + there(b, 0), atol=1e-4, rtol=0)
    cosine = nn.functional.cosine_similarity
    assert cosine(here(a, 0), there(b, 0), 0) == pytest.approx(cosine(a, b, 0), abs=3 / 64)
    assert CountSketch(None)(a, 0) is a


def test_equation_11_greedy_selection_by_utility_for_each_byte():
    sla = SLA()
    sla.agreement, sla.salience = {"a": 0.5, "b": 0.5, "c": 0.1, "d": -0.9}, {"a": 12, "b": 8, "c": 5, "d": 99}
    sla.last_selected, costs = dict.fromkeys("abcd", 0), {"a": 6, "b": 2, "c": 1, "d": 1}
    assert sla.priorities(costs, 9) == pytest.approx({"a": 0.5, "b": 1, "c": 0.25, "d": 0})
    assert fill("bacd", costs, 8) == ["b", "a"]
    assert fill("bacd", costs, 3) == ["b", "c"]


def test_equation_12_soft_weights_and_the_gate():
    sla = SLA(weak_weight=0.3, sharpness=10, agreement_threshold=0.2, gate_threshold=0.1)
    shift = math.log(3) / 10  # σ(ln 3) = 3/4
    assert [sla.soft_weight(k) for k in (0.2, 0.2 + shift, 0.2 - shift)] == pytest.approx([0.15, 0.225, 0])


def test_equation_13_strong_weak_and_gated_blocks():
    # Round 1 has no signatures, and takes block 0. In round 2, block 0 is strong, block 1 has the weight 0.3 / 2,
    # and the rest are gated. Block 1's clients are then at twice (3, 4) and (10, 0): a mean of (16.5, 2).
    sla = one_block(weak_weight=0.3, agreement_threshold=0.6)
    model = fit(Stack(4), MOVES, callbacks=[sla], wire="fp32").model
    torch.testing.assert_close(tensor(model.values()), tensor([[10.5, 14], [0.15 * 16.5, 0.15 * 2], [0, 0], [0, 0]]))


def selections(run):
    return [[i for i in range(12) if row.get(f"sla/weight/blocks.{i}") == 1] for row in run.history]


def test_selection_follows_the_signatures_and_keeps_the_mandatory_blocks():
    data = Quadratics([[1, 0] * 7, [1, 0, 1, 0, 0, 1, -1, 0, 1, 1, 0, 1, -1, 0]])
    run = fit(
        Stack(7), data, rounds=4, callbacks=[one_block(budget="40B", mandatory=2, decision_interval=3)], wire="fp32"
    )
    assert selections(run) == [[0, 1, 2, 5, 6]] + [[0, 1, 4, 5, 6]] * 3
    assert {sent.round for sent in run.trained() if "signatures" in sent.reply} == {1, 4}


def test_stale_blocks_take_turns_and_lose_none_of_their_change():
    run = fit(Stack(4), MOVES, rounds=5, callbacks=[one_block(staleness=1.1)], wire="fp32")
    assert selections(run) == [[0], [1], [2], [3], [0]]
    assert run.model.values()[2] == [3 * 0.5, 3 * 1.5]


def test_gated_blocks_and_local_norms_are_absent_from_round_messages():
    run = fit(rounds=6, callbacks=[VSNorm(), CVAlign(), SLA(weak_weight=0, decision_interval=2)])
    chosen = selections(run)
    for sent in run.trained():
        down, up = ({name for part in side.values() for name in part} for side in (sent.message, sent.reply))
        assert not [name for name in down | up if ".norm." in name or name.startswith("stem.1.")]
        down, up = ({i for i in range(12) if f"blocks.{i}.linear.weight" in names} for names in (down, up))
        assert up == set(chosen[sent.round - 1]) and len(up) == 6
        # A block comes down only as the result of its last synchronisation, or with the first model.
        assert down == (set(chosen[sent.round - 2]) if sent.round > 1 else set(range(12)))
        assert {"head.weight", "stem.0.weight"} <= sent.reply["update"].keys()


def test_the_cap_covers_weak_blocks_and_signatures():
    def uploads(cap):
        run = fit(rounds=3, callbacks=[VSNorm(), SLA(cap=cap, gate_threshold=0, sketch_width=8, decision_interval=2)])
        return [
            sum(t.nbytes for k in ("update", "signatures") for t in s.reply.get(k, {}).values()) for s in run.trained()
        ]

    assert min(uploads(None)) > 1400
    assert all(1400 - 144 < size <= 1400 for size in uploads("1.4kB"))  # a block is 144 bytes


def test_a_full_budget_is_fedavg():
    assert_same_weights(fit(callbacks=[SLA(budget=1)]).model, fit().model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0.2}, "its 4 mandatory blocks"),
        ({"cap": 0.4}, "cap is"),
        ({"budget": 20}, "a fraction of the model"),
        ({"budget": "20 apples"}, "a size such as"),
        ({"blocks": ["layers.*"]}, "no module with parameters matches"),
    ],
)
def test_sla_mistakes_are_named(options, message):
    with pytest.raises(FedCVError, match=message):
        fit(callbacks=[SLA(**options)])


def test_blocks_are_found_in_any_model():
    class Residual(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(width, width, 3), nn.BatchNorm2d(width)

    def stage(width):
        return nn.Sequential(nn.Conv2d(width, width, 3), nn.ReLU())

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    resnet = nn.Sequential(nn.Conv2d(3, 4, 1), *(nn.Sequential(Residual(w), Residual(w)) for w in (4, 8)))
    mlp = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(4, 4), nn.LayerNorm(4))))
    assert list(find_blocks(VideoTransformer(4, 4, 8, 3, 2))) == ["blocks.0", "blocks.1", "blocks.2"]
    assert list(find_blocks(nn.TransformerEncoder(layer, 2))) == ["layers.0", "layers.1"]
    assert list(find_blocks(resnet)) == ["1.0", "1.1", "2.0", "2.1"]
    assert list(find_blocks(nn.Sequential(stage(4), stage(8), nn.Linear(2, 2)))) == ["0", "1"]
    assert list(find_blocks(mlp)) == ["2", "4"]
    assert list(find_blocks(resnet, ["[12]"])) == ["1", "2"]
    assert find_blocks(ToyModel())["blocks.1"] == [
        f"blocks.1.{a}.{b}" for a in ("norm", "linear") for b in ("weight", "bias")
    ]


def test_a_block_is_the_transformers_however_wide_the_encoder():
    model, sla = ReIDClient(width=8, depth=3), SLA()
    model.build({"classes": ["a", "b"], "latent_shape": [2, 512], "protocol": "torchreid"})
    sla.setup(model)
    assert list(sla.blocks) == [f"backbone.blocks.{number}" for number in range(3)]


def shipped(name="method/fedcvu", **options):
    *_, last = (part for _, part in read_configs(find_config(name)) if "trainer" in part)
    return SLA(**last["trainer"]["callbacks+"][-1]["init_args"] | options)


def weights(run):
    return [[value for name, value in row.items() if name.startswith("sla/weight")] for row in run.history]


def agreeing(depth):
    return Stack(depth), Quadratics([[1.0] * 2 * depth] * 2)


def test_the_preset_synchronises_weakly_at_the_agreement_of_real_video():
    assert shipped().soft_weight(0.01) > 0.15 and shipped().soft_weight(-0.05) == 0


@pytest.mark.parametrize(("depth", "options"), [(2, {}), (3, {"budget": 0.4}), (4, {})])
def test_where_every_block_is_mandatory_the_preset_sends_all_and_no_signature_and_says_so(depth, options, caplog):
    run, plain = fit(*agreeing(depth), callbacks=[shipped(**options)]), fit(*agreeing(depth))
    assert_same_weights(run.model, plain.model)
    assert run.summary["bytes_by_kind"] == plain.summary["bytes_by_kind"]
    assert "nothing to choose: every block is mandatory" in run.summary["remarks"]["blocks"]
    assert caplog.text.count("nothing to choose") == 1


@pytest.mark.parametrize(
    ("costs", "budget", "remark"),
    [
        ([1] * 5, None, "every block fits"),
        ([1] * 12, 0.4, "no room to select"),
        ([1, 1, 1, 5, 1, 1], 0.5, "never select 3,"),
        ([1] * 12, None, ""),
    ],
)
def test_a_budget_that_limits_the_choice_is_remarked_on(costs, budget, remark):
    said = allow({str(i): cost for i, cost in enumerate(costs)}, sum(costs), budget, 2).remark()
    assert remark in said and bool(said) == bool(remark)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=14), st.integers(0, 1000), st.floats(0, 1))
def test_without_a_budget_any_model_keeps_its_mandatory_blocks_and_can_select_each_other(sizes, outside, share):
    names = list(map(str, range(len(sizes))))
    allowance = allow(dict(zip(names, sizes, strict=True)), sum(sizes) + outside, None, 2)
    assert set(allowance.mandatory) == {*names[:2], *names[-2:]}
    assert all(cost <= allowance.for_selection(share) <= allowance.spare for cost in allowance.optional.values())


def test_weak_blocks_take_turns_on_what_selection_leaves():
    # The budget is 1.5 blocks. Block 0 is selected, and the half that is left pays for a weak one every other round.
    sla = one_block(budget="12B", weak_weight=0.3, weak_share=0.5, agreement_threshold=0)
    found = weights(fit(*agreeing(3), rounds=6, callbacks=[sla], wire="fp32"))
    expected = [[1, 0, 0], [1, 0.3, 0], [1, 0, 0], [1, 0, 0.3], [1, 0, 0], [1, 0.3, 0]]
    torch.testing.assert_close(tensor(found), tensor(expected))


@pytest.mark.parametrize("budget", [0.35, 0.4, 0.6, 0.8])
def test_the_budget_sets_the_bytes_even_if_every_block_could_be_weak(budget):
    run = fit(*agreeing(12), rounds=6, callbacks=[shipped(budget=budget)], wire="fp32")
    blocks = (run.summary["bytes_by_kind"]["up/update"] - 6 * run.model.w.nbytes) / 8
    allowed = budget * (12 + run.model.w.nbytes / 8)
    assert 6 * allowed - 1 <= blocks <= 6 * allowed
    assert all(row[:2] == row[-2:] == [1, 1] for row in weights(run))


def test_weak_turns_resume_exactly():
    def run(**options):
        return fit(*agreeing(12), callbacks=[shipped(budget=0.45)], **options)

    run(rounds=3, run_dir="run")
    assert weights(run(rounds=6, run_dir="run", ckpt_path="last")) == weights(run(rounds=6))


def test_left_to_itself_a_model_of_two_blocks_has_no_mandatory_ones_and_the_run_says_so():
    run = fit(*agreeing(2), callbacks=[SLA(0.6, staleness=1, weak_weight=0)], wire="fp32")
    assert weights(run) == [[1, 0], [0, 1]] and "departs from its paper" in run.summary["remarks"]["blocks"]
