import numpy as np
import pytest


@pytest.fixture
def blobs():
    """Synthetic: 240 samples of 3 classes, in views of width 6, 4 and 5."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(240) % 3)
    views = [(3 * np.eye(3, width)[labels] + 0.4 * rng.normal(size=(240, width))).round(3) for width in (6, 4, 5)]
    return views, labels


@pytest.fixture
def npz(blobs, tmp_path):
    views, labels = blobs
    np.savez(tmp_path / "blobs.npz", a=views[0], b=views[1], c=views[2], y=labels)
    return tmp_path / "blobs.npz"
