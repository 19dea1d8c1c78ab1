"""Every algorithm, alone and beside the others, on a model with BatchNorm."""

from functools import cache
from itertools import combinations

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import callbacks
from callbacks import SLA, CVAlign, FedAdam, Quantize, Scaffold, VSNorm
from fedcv import FedCVError, FederatedDataModule, Site
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyData, ToyModel
from tests.helpers import fit, shallow

# These need their own task's model, and are checked with it.
FOR_ONE_TASK = {
    "CCAClustering",
    "CCAEnsemble",
    "Calibrate",
    "Consensus",
    "Discriminant",
    "FCUIF",
    "FedDMVC",
    "FederatedKMeans",
    "HFMVC",
    "JoinedViews",
    "Solve",
    "LabelsFirst",
    "MixedViews",
    "MixtureOfExperts",
    "Ridge",
    "SocialLearning",
    "SpectralContrast",
}
FOR_PRIVACY = {"ClientDP", "SampleDP", "SecureSum"}  # tests/privacy has their pairs
APART = {"TrainAlone", "Rivals", "LoRA", "LinkIdentities", "FewerSteps"}  # test_personal, test_lora, test_backbone
NAMES = sorted(set(callbacks.__all__) - FOR_ONE_TASK - FOR_PRIVACY - APART)
# Those that are left out differ from FedAdam or Median in one formula, which is checked against Flower.
PERSONAL = ["Ditto", "FedNova", "FedPer", "FedSAM"]  # these meet the others in one stack
UNEQUAL = ["FedBuff", "FedProto", "FedRep", "HeteroFL"]  # test_fedbuff and test_unequal_models have their pairs
KINDS = [name for name in NAMES if name not in ("FedAdagrad", "FedYogi", "Krum", "TrimmedMean", *PERSONAL, *UNEQUAL)]
OPTIMIZERS = ["FedAdagrad", "FedAdam", "FedAvgM", "FedYogi"]
REFUSED = {("FedBN", "VSNorm"), ("FedDyn", "SLA"), ("FedDyn", "Scaffold"), ("FedDyn", "Median")}
REFUSED |= {("FedDyn", "FedNova"), ("FedNova", "SLA")}
REFUSED |= set(combinations(sorted([*OPTIMIZERS, "FedDyn"]), 2))
OPTIONS = {"FedDyn": {"alpha": 0.5}, "FedAdagrad": {"lr": 0.04}}


def make(name):
    return getattr(callbacks, name)(**OPTIONS.get(name, {}))


def for_names(names, model=ToyModel):
    """SLA needs many blocks to choose from."""
    return model() if "SLA" in names else shallow(model())


class AdamWModel(ToyModel):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS + PERSONAL + UNEQUAL[1:])
def test_every_callback_passes_check_callback(name):
    check_callback(make(name), model=for_names([name]), datamodule=ToyData((4, 6, 8, 12)), rounds=3, evaluate_every=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(FOR_ONE_TASK))
def test_a_callback_for_another_task_is_refused_by_name(name):
    with pytest.raises(FedCVError, match=name):
        fit(callbacks=[make(name)])


def test_the_personal_methods_run_together_and_beside_the_others():
    stack = [*map(make, PERSONAL), VSNorm(), CVAlign(), Scaffold(), FedAdam(), Quantize()]
    assert [row["replies"] for row in fit(data=ToyData((4, 8)), callbacks=stack).history] == [2, 2]


@pytest.mark.long
def test_a_full_stack_passes_check_callback():
    stack = [VSNorm(), CVAlign(), SLA(staleness=1, decision_interval=2), Scaffold(), FedAdam(), Quantize(4)]
    check_callback(
        *stack, model=AdamWModel(), datamodule=ToyData((4, 6, 8, 12)), keep_optimizer_state=True, lr_schedule="cosine"
    )


class Cones(FederatedDataModule):
    """Three classes without noise or margin, so that accuracy keeps rising for as long as a method keeps learning."""

    def sites(self):
        inputs = torch.randn(600, 6, generator=torch.Generator().manual_seed(0))
        *trains, test = (TensorDataset(x, (x[:, :3] - x[:, 3:]).argmax(1)) for x in inputs.split([2, 18, 60, 120, 400]))
        clients = [Site(f"client {i}", DataLoader(train, 60), len(train)) for i, train in enumerate(trains)]
        return [*clients, Site("newcomer", test=DataLoader(test, 400), groups=("unseen",))]


@cache
def learn(name, model, deep, rounds=15):
    precision = "bf16-mixed" if model is AdamWModel else "32-true"
    options = {"callbacks": [make(name)] if name else [], "precision": precision, "evaluate_every": rounds}
    return fit(for_names(["SLA"] * deep, model), Cones(), rounds=rounds, participation=0.75, seed=0, **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "model"),
    [(name, AdamWModel) for name in NAMES if name not in UNEQUAL]
    + [(name, ToyModel) for name in ("FedAdam", "FedAvgM", "Scaffold")],
)
def test_every_algorithm_learns_with_partial_participation_and_unequal_clients(name, model):
    run, fedavg, early = (learn(n, model, name == "SLA", rounds) for n, rounds in ((name, 15), (None, 15), (None, 5)))
    assert all(row["replies"] == 3 for row in run.history)
    assert early.summary["metrics"]["unseen/top1"] < 0.75 < run.summary["metrics"]["unseen/top1"]
    if name not in ("Ditto", "Krum"):  # Ditto's global model is FedAvg's, and Krum keeps all of three replies
        assert not torch.allclose(run.model.head.weight, fedavg.model.head.weight, rtol=0, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(("one", "other"), sorted({*combinations(KINDS, 2), *REFUSED}))
def test_every_pair_runs_or_is_refused_with_a_reason(one, other):
    pair = [make(one), make(other)]
    if (one, other) in REFUSED:
        for order in (pair, pair[::-1]):
            with pytest.raises(FedCVError, match=rf"({one}|{other}) cannot be combined with ({one}|{other}): .+"):
                fit(callbacks=order)
        return
    first, second = (
        fit(for_names([one, other]), ToyData((4, 8)), callbacks=order, evaluate_every=2) for order in (pair, pair[::-1])
    )
    assert [row["replies"] for row in first.history] == [2, 2]
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=1e-3)
