"""The options of timelines and tracks."""

from typing import Any

from fedcv.cli.plain import PlainParser

_DETECTOR = (
    "An object detector of transformers, by its name or folder; by default facebook/detr-resnet-50. Or motion, which "
    "needs a fixed camera, downloads nothing, and is far faster."
)
_FRAME_RATE = "Frames a second, for a recording that is a folder of frames."

TIMELINE_OPTIONS: dict[str, tuple[Any, str]] = {
    "windows": (
        list[float] | float | str | None,
        "Window lengths in seconds, as in 1.5,3. By default the training clips'.",
    ),
    "threshold": (float | None, "The least confidence of an event. By default it comes from the validation clips."),
    "seconds": (float | None, "Stop watching a stream or a device after so long. By default it never stops."),
}
RECORDING_OPTIONS: dict[str, tuple[Any, str]] = {
    "detector": (str | None, f"For --by_track. {_DETECTOR}"),
    "frame_rate": (float | None, _FRAME_RATE),
}
UNKNOWN_OPTION: dict[str, tuple[Any, str]] = {
    "unknown": (bool | None, "false gives the likeliest class even to a clip that is far from all of them."),
}
BY_TRACK = "Follow each person. A timeline then labels each apart, and re-identification searches raw recordings."


def track_parser() -> PlainParser:
    parser = PlainParser(description="Find the people in a recording, follow them, and write their boxes as CSV.")
    parser.add_argument("path", type=str, help="A video, or a folder of frames.")
    parser.add_argument("-o", "--output", type=str | None, help="The CSV to write. By default, standard output.")
    parser.add_argument("--detector", type=str | None, help=_DETECTOR)
    rate = "Frames searched in a second, at most; by default 10. Boxes in the frames between are interpolated."
    parser.add_argument("--rate", type=float | None, help=rate)
    parser.add_argument("--mot", type=str | None, help="Also write the boxes in MOTChallenge's format.")
    parser.add_argument("--video", type=str | None, help="Also write an .mp4 with the boxes drawn.")
    parser.add_argument("--clips", type=str | None, help="Also write a folder with each track's clip, and a manifest.")
    parser.add_argument("--camera", type=str | None, help="The camera in that manifest. By default, the file's name.")
    parser.add_argument("--frame_rate", type=float | None, help=_FRAME_RATE)
    parser.add_argument("--device", type=str, default="auto", help="Where the detector runs: cpu, cuda, or auto.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the outputs if they exist.")
    return parser
