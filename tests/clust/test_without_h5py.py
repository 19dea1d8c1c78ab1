"""h5py is not installed with fedcv on a Python that it has no wheel for."""

import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from fedclust.data.readers.containers import read_variables
from fedcv import FedCVError


@pytest.mark.parametrize("header", [0, 512])
def test_only_an_hdf5_file_needs_it(header, monkeypatch):
    with h5py.File("new.mat", "w", userblock_size=header) as file:
        file["a"] = np.eye(2)
    scipy.io.savemat("old.mat", {"a": np.eye(2)})
    np.savez("arrays.npz", a=np.eye(2))
    assert read_variables(Path("new.mat"))["a"].trace() == 2
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert read_variables(Path("old.mat"))["a"].trace() == read_variables(Path("arrays.npz"))["a"].trace() == 2
    with pytest.raises(FedCVError, match="pip install h5py"):
        read_variables(Path("new.mat"))
