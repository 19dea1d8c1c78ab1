"""Under ``trainer.monitor`` a run ends with what it would have had, had it ended at its best round."""

from pathlib import Path

import pytest
import torch

import fedcv
from callbacks import FedPer, Scaffold
from fedcv.storage.finished import FinishedRun
from fedcv.testing.toy import ToyData, ToyModel
from tests.deploy.test_protocol import deploy
from tests.helpers import Tapped, assert_same_weights, fit

WATCHED = {"rounds": 9, "monitor": "val/seen/merit", "patience": 2}


class BestInRoundTwo(ToyModel):
    def validation_step(self, batch, batch_idx):
        self.log("merit", -abs(self.trainer.round - 2.0))


class Validated(ToyData):
    def sites(self):
        sites = super().sites()
        return [*(fedcv.Site(s.name, s.train, s.samples, s.test, s.test, s.groups) for s in sites[:-1]), sites[-1]]


def run(ckpt_path=None, **options):
    return fit(BestInRoundTwo(), Validated((4, 6)), ckpt_path, callbacks=[FedPer(unseen="mean")], **options)


def assert_ends_as(found, expected, rounds=4):
    assert (found.summary["rounds"], found.summary["best_round"]) == (rounds, 2)
    assert_same_weights(found.model, expected.model)
    for part in ("metrics", "by_client"):  # a variant is scored at the end, and this merit depends on when
        theirs, ours = (run.summary[part] | {"val/global/seen/merit": 0} for run in (expected, found))
        assert ours == theirs


def test_the_model_the_scores_and_the_clients_own_layers_are_the_best_rounds():
    short, stopped = run(run_dir="short"), run(run_dir="stopped", checkpoint_every=3, **WATCHED)
    assert_ends_as(stopped, short)
    assert_ends_as(run(**WATCHED | {"rounds": 3}), short, rounds=3)
    assert stopped.summary["bytes_per_client"] > 1.9 * short.summary["bytes_per_client"]
    torch.testing.assert_close(*(FinishedRun.of(path).own_tensors("client 1") for path in ("stopped", "short")))
    scores = Tapped(run_dir="stopped", callbacks=stopped.callbacks).test(BestInRoundTwo(), Validated((4, 6)))
    assert scores == short.summary["metrics"]


def test_a_resume_and_a_branch_know_the_best_round_and_go_on_from_the_last():
    def interrupt(sent):
        if sent.round == 4:
            raise KeyboardInterrupt

    short = run()
    with pytest.raises(KeyboardInterrupt):
        run(run_dir="a", tamper=interrupt, **WATCHED)
    assert_ends_as(run("a", **WATCHED), short)
    assert_ends_as(run("last", run_dir="a", **WATCHED), short)
    assert_ends_as(run("last", run_dir="a", **WATCHED), short)  # it has finished
    unwatched = run("last", run_dir="a", rounds=5)
    assert_same_weights(unwatched.model, run(rounds=5).model)
    assert "best_round" not in unwatched.summary and not list(Path("a").glob("checkpoints/*/best"))


@pytest.mark.parametrize(("callbacks", "best"), [([Scaffold], 2), ([FedPer], None)])
def test_real_sites_end_at_the_best_round_unless_they_have_models_of_their_own(callbacks, best):
    def options():
        return {"callbacks": [kind() for kind in callbacks]}

    found = deploy(BestInRoundTwo, {"a": Validated((4, 6))}, options, run_dir="server", **WATCHED)
    assert (found.summary["rounds"], found.summary.get("best_round")) == (4, best)
    expected = fit(BestInRoundTwo(), Validated((4, 6)), rounds=best or 4, **options())
    (folder,) = Path("a").glob("2*")
    assert_same_weights(fedcv.load_model(folder, BestInRoundTwo), expected.model)
