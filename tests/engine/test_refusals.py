"""A run that is refused changes nothing on disk, and one that is replaced lasts until the new one has finished."""

from pathlib import Path

import pytest

import fedcv
from fedcv import FedCVError
from tests.helpers import Quadratic, Quadratics, Tapped


class Fails(fedcv.Callback):
    def __init__(self, round=0, error=FedCVError):
        self.round, self.error = round, error

    def on_round_end(self, server):
        if server.round == self.round:
            raise self.error("not this")


def fit(*fault, ckpt_path=None, lr=0.1, **options):
    trainer = Tapped(**{"rounds": 2, "run_dir": "runs/a", **options}, callbacks=[Fails(*fault)], logger="csv")
    trainer.config_text = lambda **_: f"options: {str(options)!r}\n"
    return trainer.fit(Quadratic(lr=lr), Quadratics([1, 2]), ckpt_path)


def disk(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


SOLVES = {"phases": [fedcv.Phase(rounds=2, train=False)]}
REFUSALS = [((1,), {}), ((2,), SOLVES), ((), {"lr": float("inf")}), ((), {"monitor": "val/gap"})]
"""In the first round, in a later one that trains nothing, once no reply has been usable, and before the rounds."""


@pytest.mark.parametrize(("fault", "options"), REFUSALS)
def test_a_refused_run_leaves_no_folder_and_replaces_no_run(fault, options):
    with pytest.raises(FedCVError):
        fit(*fault, **options)
    assert not disk()
    fit(rounds=3)
    before = disk()
    with pytest.raises(FedCVError):
        fit(*fault, overwrite=True, **options)
    assert disk() == before


def test_a_refused_resume_leaves_the_run_finished():
    fit()
    before = disk()
    with pytest.raises(FedCVError, match="not this"):
        fit(3, ckpt_path="last", rounds=4)
    assert disk() == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_stops_keeps_the_one_that_it_replaces_until_it_has_finished(error):
    fit(rounds=3)
    before, model = disk(), Path("runs/a/model.safetensors").read_bytes()
    with pytest.raises(error):
        fit(1, error, overwrite=True)
    assert disk() == before
    with pytest.raises(error):
        fit(2, error, overwrite=True)
    assert Path("runs/a/.replaced/1/model.safetensors").read_bytes() == model
    assert fit(ckpt_path="last")["rounds"] == 2 and not Path("runs/a/.replaced").exists()


def test_a_run_that_is_refused_after_it_has_trained_loses_neither_run():
    fit(rounds=3)
    before = disk()
    with pytest.raises(FedCVError):
        fit(2, overwrite=True)
    assert before.items() <= disk().items()
    resumed = fit(ckpt_path="last", run_dir="runs/a/failed-1")
    assert resumed["rounds"] == 2 and before.items() <= disk().items()
