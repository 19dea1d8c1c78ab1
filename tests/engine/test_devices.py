"""Choosing a device and a precision. A Mac's GPU is only mocked."""

import pytest
from lightning.fabric.accelerators import MPSAccelerator

import fedcv
from fedcv.cli.parser import Parser, add_run_options
from tests.helpers import Quadratic, Quadratics, fit


@pytest.fixture(scope="module")
def parser():
    add_run_options(parser := Parser())
    return parser


def test_auto_takes_the_cpu_and_not_mps(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert fedcv.Trainer().fabric.device.type == "cpu"
    assert fedcv.Trainer(accelerator="mps").fabric.device.type == "mps"


def test_fp64_on_mps_is_refused_with_a_way_on():
    class NeedsFP64(fedcv.Callback):
        def on_train_start(self, client):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    with pytest.raises(fedcv.FedCVError, match="accelerator to cpu"):
        fit(Quadratic(), Quadratics([1]), callbacks=[NeedsFP64()])


@pytest.mark.parametrize(
    ("words", "precision"),
    [
        ("-c method/h2 -c method/quantize", "auto"),
        ("-c method/h2_no_b", "auto"),
        ("-c method/h2 -c method/cca", "32-true"),
        ("-c method/h2_no_b -c method/h2_fast", "32-true"),
        ("-c method/h2 --trainer.precision auto -c method/cca", "auto"),
        ("--trainer.precision 32-true -c method/h2", "32-true"),
        ("--trainer.precision bf16-mixed -c method/h2 -c method/cca", "bf16-mixed"),
    ],
)
def test_a_methods_precision_is_its_own_and_the_users_holds(words, precision, parser):
    assert parser.parse_args(["-c", "multiview", *words.split()]).trainer.precision == precision
