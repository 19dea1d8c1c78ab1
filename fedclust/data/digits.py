"""A data set that needs no download."""

import numpy as np

from fedclust.data.module import MultiViewDataModule
from fedclust.data.readers.dataset import MultiView, View
from fedcv.errors import require


class Digits(MultiViewDataModule):
    """The 1,797 handwritten digits that scikit-learn bundles, as two views: their even and their odd pixel rows."""

    def read(self) -> MultiView:
        from sklearn.datasets import load_digits

        require(self.path is None, "demo_cluster has its own data. For yours, use --config multiview.")
        digits = load_digits()
        count, everyone = len(digits.target), np.ones(len(digits.target), bool)
        views = [
            View(name, digits.images[:, start::2].reshape(count, -1).astype(np.float32), everyone)
            for start, name in enumerate(("even_rows", "odd_rows"))
        ]
        return MultiView(views, [str(row) for row in range(count)], [str(digit) for digit in digits.target])
