"""What happens on a Mac, as far as a mock of its GPU can show."""

import pytest
from lightning.fabric.accelerators import MPSAccelerator

import fedcv
from tests.helpers import Quadratic, Quadratics, fit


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
