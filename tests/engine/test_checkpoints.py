import csv
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedcv
from callbacks import SLA, CVAlign, VSNorm
from fedcv import FedCVError
from fedcv.storage.run_folder import RunFolder
from fedcv.storage.tensors import load_tree, save_tree
from fedcv.testing.toy import ToyData, ToyModel
from tests.helpers import Tapped, assert_same_weights, fit

SMALL = (4, 6)


def fedcvu(run_dir, ckpt_path=None, **options):
    callbacks = [VSNorm(), CVAlign(), SLA(staleness=1, decision_interval=2)]
    options = {"rounds": 3, "lr_schedule": "cosine", "callbacks": callbacks, **options}
    return fit(None, ToyData(SMALL), ckpt_path, run_dir=run_dir, **options)


def results(folder):
    """Everything that a run produced, but for timings."""
    with Path(folder, "metrics.csv").open() as file:
        rows = [{**row, "seconds": 0} for row in csv.DictReader(file)]
    summary = {**json.loads(Path(folder, "summary.json").read_text()), "seconds": 0}
    return rows, summary, Path(folder, "model.safetensors").read_bytes()


def test_the_run_folder():
    run = fedcvu("run")
    rows, summary, _ = results("run")
    assert [row["round"] for row in rows] == ["1", "2", "3"]
    assert (summary["format_version"], summary["rounds"]) == (1, 3)
    assert summary["metrics"]["unseen/top1"] == float(rows[-1]["unseen/top1"])
    assert summary["bytes_per_client"] == float(rows[-1]["bytes_per_client"])
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["round-00003"]
    torch.testing.assert_close(safetensors.torch.load_file("run/model.safetensors"), dict(run.model.state_dict()))
    assert Path("run/model.safetensors").stat().st_mode == Path("run/summary.json").stat().st_mode


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_dying_at_any_change_to_the_disk_resumes_to_the_same_results():
    """A child process dies, with no clean-up, just before its n-th rename, link or deletion."""

    def run_until(fatal):
        calls = 0

        def mortal(function):
            def call(*arguments, **options):
                nonlocal calls
                if (calls := calls + 1) == fatal:
                    os._exit(9)
                return function(*arguments, **options)

            return call

        for name in ("replace", "rename", "link", "rmdir"):
            setattr(os, name, mortal(getattr(os, name)))
        fedcvu(f"run{fatal}", rounds=2)

    fedcvu("whole", rounds=2)
    for fatal in range(1, 100):
        if not (child := os.fork()):
            try:
                run_until(fatal)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        fedcvu(f"run{fatal}", "last", rounds=2)
        assert results(f"run{fatal}") == results("whole")
        if status == 0:
            break
    assert 15 < fatal < 99


def test_state_on_disk_and_sparse_checkpoints_give_the_same_results():
    def interrupt(sent):
        if sent.round == 4:
            raise KeyboardInterrupt

    options = {"rounds": 5, "keep_optimizer_state": True, "participation": 0.5}
    fedcvu("memory", **options)
    with pytest.raises(KeyboardInterrupt):
        fedcvu("disk", state_memory_mb=0, checkpoint_every=2, tamper=interrupt, **options)
    resumed = fedcvu("disk", "last", state_memory_mb=0, **options)
    assert resumed.trained()[0].round == 3
    assert results("disk") == results("memory")


def test_a_finished_run_can_be_extended_branched_and_tested():
    fedcvu("a", lr_schedule="constant", rounds=2)
    branch = fedcvu("b", "a", lr_schedule="constant")
    assert_same_weights(branch.model, fedcvu("a", "last", lr_schedule="constant").model)
    assert_same_weights(branch.model, fedcvu(None, lr_schedule="constant").model)
    scores = Tapped(run_dir="a", callbacks=branch.callbacks).test(ToyModel(), ToyData(SMALL))
    assert scores == branch.summary["metrics"]


def test_a_run_is_replaced_only_on_request_and_only_by_a_run_that_can_start():
    fedcvu("run")
    before = results("run")
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(FedCVError, match="holds a finished run"):
        fedcvu("run")
    with pytest.raises(FedCVError, match="no training batch"):
        fit(None, Empty(), run_dir="run", overwrite=True)
    assert results("run") == before
    fit(run_dir="run", overwrite=True, rounds=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["round-00001"]
    assert Path("run/notes.txt").read_text() == "mine"


class Empty(fedcv.FederatedDataModule):
    def sites(self):
        return [fedcv.Site("empty", [], 0)]


def test_a_finished_run_without_checkpoints_is_not_restarted_by_a_resume():
    fedcvu("run")
    Path("run/checkpoints").rename("elsewhere")
    with pytest.raises(FedCVError, match="holds a finished run"):
        fedcvu("run", "last")


def test_two_runs_cannot_share_a_folder():
    with RunFolder(Path("run")).locked(), pytest.raises(FedCVError, match="Another run is using"):
        fit(run_dir="run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "different seed"),
        ({"callbacks": [VSNorm()]}, "different callbacks"),
        ({"data": ToyData((4, 8))}, "client 1 was 6 samples, and is now 8"),
        ({"rounds": 1}, "has already run 2"),
        ({"ckpt_path": "nowhere"}, "no checkpoint in nowhere"),
        ({"ckpt_path": "run/checkpoints/round-00001"}, "has later checkpoints"),
    ],
)
def test_a_resume_of_something_else_is_refused(change, message):
    fit(data=ToyData(SMALL), run_dir="run", keep_checkpoints=2)
    with pytest.raises(FedCVError, match=message):
        fit(**{"data": ToyData(SMALL), "run_dir": "run", "ckpt_path": "last", **change})
    assert Path("run/summary.json").exists()


@pytest.mark.parametrize("name", ["server", "client-1"])
def test_a_truncated_checkpoint_is_named(name):
    fedcvu("run")
    path = Path(f"run/checkpoints/round-00003/{name}.safetensors")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(FedCVError, match=f"{name}.safetensors is missing or damaged"):
        fedcvu("run", "last")


def test_a_newer_format_is_refused():
    fedcvu("run")
    path = Path("run/checkpoints/round-00003/server.safetensors")
    save_tree(path, {**load_tree(path), "format_version": 3})
    with pytest.raises(FedCVError, match="checkpoint format 3"):
        fedcvu("run", "last")


def test_state_survives_storage_without_pickle():
    shared = torch.arange(3)
    plain = {1: (None, True), "set": {2, 3}, "tensor": [float("inf"), "x"]}
    save_tree(Path("tree"), [plain, shared, shared[1:]])
    loaded = load_tree(Path("tree"))
    assert (loaded[0], loaded[1].tolist(), loaded[2].tolist()) == (plain, [0, 1, 2], [1, 2])
    with pytest.raises(FedCVError, match="cannot hold a object"):
        save_tree(Path("tree"), object())


def test_lightning_loggers_get_every_round():
    run = fit(run_dir="run", logger=["csv", "tensorboard", CSVLogger("mine")])
    expected = [row["unseen/top1"] for row in run.history]
    for path in ("run/logs/csv/version_0/metrics.csv", "mine/lightning_logs/version_0/metrics.csv"):
        with Path(path).open() as file:
            assert [float(row["unseen/top1"]) for row in csv.DictReader(file)] == expected
    events = EventAccumulator("run/logs/tensorboard/version_0").Reload().Scalars("unseen/top1")
    assert [(event.step, event.value) for event in events] == list(enumerate(expected, 1))
