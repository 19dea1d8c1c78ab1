"""Finding which layout a data set of clips has, and reading it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedcv.data.tables import find_tables, warn_of_twins
from fedcv.errors import FedCVError, listing, require
from fedcv.system.console import say
from fedcv.video.io import files, published, trees
from fedcv.video.io.manifest import Clip, read_manifest

JUNK = "-1"
"""In re-identification, the label of a detection that no ranking counts."""

_BY_FOLDERS = {"MARS": published.mars, "WARD": published.ward, "Market-1501": published.market}
_BY_NAMES = {
    "MCAD": published.mcad,
    "NTU RGB+D": published.ntu,
    "DukeMTMC-VideoReID": published.duke,
    "MSMT17": published.msmt,
    "iLIDS-VID": published.ilids,
    "PRID 2011": published.prid,
}


@dataclass(frozen=True)
class Survey:
    """A data set's layout and clips, and by reason the files in its folder that no clip uses."""

    layout: str
    clips: list[Clip]
    left_out: dict[str, list[Path]] = field(default_factory=dict)

    def omissions(self) -> Iterator[str]:
        for reason, found in self.left_out.items():
            which = f"{len(found)} files, such as {found[0]}" if len(found) > 1 else f"1 file, {found[0]}"
            yield f"Left out {which}: {reason}."


def survey(path: Path, labelled: bool = True) -> Survey:
    """``read_clips``, with an account of every file. It warns of names that nearly match."""
    layout, clips = read_clips(path, labelled)
    for column in ("camera", "label", "subject"):
        warn_of_twins((getattr(clip, column) for clip in clips), column)
    omitted = files.left_out(path.absolute(), clips, layout == "manifest") if path.is_dir() else {}
    return Survey(layout, clips, omitted)


def read_and_say(path: Path, labelled: bool = True) -> tuple[str, list[Clip]]:
    """``read_clips``, for a command that says which layout it took, and what it left out."""
    found = survey(path, labelled)
    if labelled or found.left_out:
        say("\n".join([f"Found {len(found.clips)} clips in {path}. The layout is {found.layout}.", *found.omissions()]))
    return found.layout, found.clips


def read_clips(path: Path, labelled: bool = True) -> tuple[str, list[Clip]]:
    """The name of the layout, and its clips. Unless ``labelled``, they need no label or camera, and may lie loose."""
    require(path.exists(), f"{path} does not exist.")
    path = path.absolute()
    if files.is_source(path) and path.is_file():
        require(not labelled, f"{path} is one clip. Training needs a manifest or a folder of clips.")
        return "one clip", [Clip(path, "", "")]
    if path.is_file() or find_tables(path):
        return "manifest", read_manifest(path, labelled)
    for name, from_folders in _BY_FOLDERS.items():
        if clips := from_folders(path):
            return name, clips
    if not (parts := trees.without_flow(path, list(files.sources(path)))):
        held = listing((entry.name for entry in files.entries(path)), 5) or "nothing"
        raise FedCVError(f"{path} holds no manifest, and no videos or frames. It has {held}. {trees.MANIFEST_ADVICE}")
    for name, from_names in _BY_NAMES.items():
        if clips := from_names(path, list(parts)):
            return name, clips
    try:
        return trees.read_tree(path, parts)
    except FedCVError:
        if labelled:
            raise
    return "loose clips", [Clip(source, "", "") for source in parts]
