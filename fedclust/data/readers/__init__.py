"""Reading multi-view data sets: .mat, .npz, and tables."""

from pathlib import Path

import numpy as np

from fedclust.data.readers.arrays import read_arrays
from fedclust.data.readers.dataset import Layout, MultiView
from fedclust.data.readers.folder import read_folder
from fedclust.data.readers.sources import SUFFIXES, list_tables
from fedcv.data.tables import warn_of_twins
from fedcv.errors import listing, require

CONTAINERS = (".mat", ".npz")


def read_multiview(path: Path, layout: Layout) -> MultiView:
    require(path.exists(), f"There is no file or folder {path}.")
    if path.is_dir() and not list_tables(path):
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in CONTAINERS)
        require(files, f"{path} holds no .csv, .xlsx, .parquet, .mat or .npz file.")
        require(len(files) == 1, f"{path} holds several data sets. Name one: {listing(file.name for file in files)}.")
        path = files[0]
    tables = path.is_dir() or path.suffix.lower() in SUFFIXES
    require(
        tables or path.suffix.lower() in CONTAINERS,
        f"{path} is not a .mat or .npz file, a table, or a folder of tables.",
    )
    data = (read_folder if tables else read_arrays)(path, layout)
    bare = [data.ids[row] for row in np.flatnonzero(~data.present.any(1))]
    require(not bare, f"{path}: sample {listing(bare, 5)} has no view at all. Remove it, or set --data.skip_rows.")
    warn_of_twins(data.sites or (), "site")
    return data
