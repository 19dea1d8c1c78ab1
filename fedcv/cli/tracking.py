"""``fedcv track``: the people in a recording."""

from pathlib import Path

from jsonargparse import Namespace

from fedcv.cli.outputs import check_output, write_rows
from fedcv.errors import require, require_positive
from fedcv.system.console import say
from fedcv.video.io.layouts import read_clips
from fedcv.video.tracking import outputs
from fedcv.video.tracking.follower import RATE, choose_detector
from fedcv.video.tracking.tracks import COLUMNS, find_tracks


def run(options: Namespace) -> None:
    require_positive("track", rate=options.rate, frame_rate=options.frame_rate)
    names = [name for name in ("output", "mot", "video") if options[name] is not None]
    files = {name: check_output(options[name], options, f"--{name}") for name in names}
    folder = None if options.clips is None else _check_folder(Path(options.clips).expanduser())
    targets = [path.resolve() for path in (*files.values(), *([folder] if folder else ()))]
    require(len(set(targets)) == len(targets), "Each of --output, --mot, --video and --clips needs a name of its own.")
    require("video" not in files or files["video"].suffix.lower() == ".mp4", "--video must end in .mp4.")
    clips = read_clips(path := Path(options.path).expanduser(), labelled=False)[1]
    require(len(clips) == 1, f"{path} holds {len(clips)} recordings. Track them one at a time.")

    (clip,), detector = clips, choose_detector(options.detector, options.device)
    if options.detector != "motion" and options.device in ("auto", "cpu"):
        say("Without a GPU this detector takes seconds for a frame. A fixed camera can use --detector motion.")
    tracks = find_tracks(clip, detector, options.rate or RATE, options.frame_rate)
    require(tracks.times, f"{clip}: {tracks.fault}.")
    say(f"Found {len(tracks.by_number)} tracks in {len(tracks.times)} frames.")
    write_rows(COLUMNS, tracks.rows(), files.get("output"))
    if "mot" in files:
        outputs.write_mot(tracks, files["mot"])
    if "video" in files:
        outputs.draw(tracks, files["video"])
    if folder:
        outputs.write_clips(tracks, folder, options.camera or clip.camera or clip.path.stem)
        say(f"Fill in the labels in {folder / outputs.MANIFEST}.")
    require(not tracks.fault, f"{clip}: {tracks.fault}. The tracks before that were written.")


def _check_folder(folder: Path) -> Path:
    """Even --overwrite does not replace a manifest, which may have been labelled since."""
    require(folder.parent.is_dir(), f"--clips: there is no folder {folder.parent}.")
    empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(empty, f"--clips: {folder} is not empty, and may hold labels. Choose a new folder.")
    return folder
