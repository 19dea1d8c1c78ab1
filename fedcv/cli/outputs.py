"""Checking where a command is to write, before its work starts, so that none is wasted and no input is lost."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jsonargparse import Namespace

from fedcv.data.tables import print_table, write_table
from fedcv.errors import FedCVError, require
from fedcv.storage.run_folder import RunFolder
from fedcv.system.console import say
from fedcv.video.io.addresses import is_live
from fedcv.video.io.decode import frame_files
from fedcv.video.io.layouts import read_clips

_DATA = (".csv", ".tsv", ".mat", ".npz", ".npy", ".xlsx", ".xlsm", ".parquet", ".pq")
"""Files in a folder of data that may be read as a manifest, a view or labels."""


def check_output(name: str, options: Namespace, flag: str = "--output") -> Path:
    output = Path(name).expanduser()
    require(not output.is_dir(), f"{flag}: {output} is a folder.")
    require(output.parent.is_dir(), f"{flag}: there is no folder {output.parent}.")
    if output.exists():
        for given in _inputs(options):
            same = given.exists() and output.samefile(given)
            require(not same, f"{flag}: {output} is one of this command's inputs, and is never replaced.")
        require(options.overwrite, f"{output} exists. Choose another {flag}, or add --overwrite.")
    return output


def write_rows(header: Sequence[str], rows: Iterable[Sequence[object]], output: Path | None) -> None:
    if output is None:
        print_table(sys.stdout, header, rows)
    else:
        write_table(output, header, rows := list(rows))
        say(f"Wrote {len(rows)} rows to {output}.")


def _inputs(options: Namespace) -> Iterator[Path]:
    if options.get("run"):
        yield (run := Path(options.run).expanduser())
        if (folder := RunFolder(run if run.is_dir() else run.parent)).model.exists():
            yield from (folder.model, folder.config, folder.summary, folder.metrics, folder.details, folder.origin)
            yield folder.client_models
            yield from folder.checkpoints.rglob("*")
    names = (options.get("path"), options.get("gallery"))
    for path in (Path(name).expanduser() for name in names if name and not is_live(name)):
        yield path
        yield from (entry for entry in (path.iterdir() if path.is_dir() else ()) if entry.suffix.lower() in _DATA)
        with suppress(FedCVError, OSError):  # it is not clips, or the command will say what is wrong with them
            for clip in read_clips(path, labelled=False)[1]:
                yield from frame_files(clip)
