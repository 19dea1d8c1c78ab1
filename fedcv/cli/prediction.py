"""``fedcv predict`` and ``fedcv calibrate``: putting a trained model to use."""

import inspect
import shlex
import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.inspection import LAYOUT_OPTIONS, add_options, given_options
from fedcv.cli.parser import Parser
from fedcv.console import say
from fedcv.data.tables import print_table, write_table
from fedcv.errors import require
from fedcv.loading import load_model, save_model
from fedcv.video.client import ClipClient

_CALIBRATED = "calibrated.safetensors"
_CLIP_OPTIONS: dict[str, tuple[Any, str]] = {
    "camera": (str | None, "The camera of all these clips, if the data does not say."),
    "skip_unreadable": (bool | None, "Leave out clips that cannot be read, instead of stopping."),
}
_ANSWER_OPTIONS: dict[str, tuple[Any, str]] = {
    "gallery": (str | None, "For re-identification: the clips to search. By default, the new clips themselves."),
    "top": (int | None, "Rows for each clip. By default 1 label, or 10 matches."),
}


def _parser(description: str, output: str, options: dict[str, tuple[Any, str]]) -> Parser:
    parser = Parser(description=description)
    parser.add_argument("run", type=str, help="A finished run's folder, or a model's file.")
    parser.add_argument(
        "path", type=str, help="The new data: any form that fit reads, or loose clips. It needs no labels."
    )
    parser.add_argument("-o", "--output", type=str | None, help=output)
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    add_options(parser, "Clips", options)
    return parser


def calibrate_parser() -> Parser:
    output = f"The model to write. By default {_CALIBRATED}, beside the model that was read."
    return _parser("Fit new cameras' normalisation to their unlabelled clips.", output, _CLIP_OPTIONS)


def calibrate(options: Namespace) -> None:
    model, source = load_model(options.run), Path(options.run).expanduser()
    require(isinstance(model, ClipClient), f"Calibration is for video, and {source} holds a {type(model).__name__}.")
    assert isinstance(model, ClipClient)
    default = (source if source.is_dir() else source.parent) / _CALIBRATED
    output = _check_output(options.output or str(default), options.overwrite)
    for camera, clips in model.calibrate(options.path, **given_options(options, _CLIP_OPTIONS)).items():
        say(f"Calibrated {f'camera {camera}' if camera else 'an unnamed camera'} on {clips} clips.")
    save_model(model, output)
    print(f"To use it: fedcv predict {shlex.quote(str(output))} CLIPS")


def parser() -> Parser:
    output = "The CSV to write. By default, standard output."
    parser = _parser("Apply a trained model to new data, and write CSV.", output, _ANSWER_OPTIONS | _CLIP_OPTIONS)
    add_options(parser, "Multi-view data", LAYOUT_OPTIONS)
    return parser


def run(options: Namespace) -> None:
    output = None if options.output is None else _check_output(options.output, options.overwrite)
    model = load_model(options.run)
    given = given_options(options, LAYOUT_OPTIONS | _ANSWER_OPTIONS | _CLIP_OPTIONS)
    for name in given.keys() - inspect.signature(model.predict).parameters.keys():
        require(False, f"--{name} does not apply to this run's model, {type(model).__name__}.")
    columns = model.predict(Path(options.path).expanduser(), **given)
    rows = list(zip(*columns.values(), strict=True))
    if output is None:
        print_table(sys.stdout, list(columns), rows)
    else:
        write_table(output, list(columns), rows)
        say(f"Wrote {len(rows)} rows to {output}.")


def _check_output(name: str, overwrite: bool) -> Path:
    """Before the work starts, so that none is wasted."""
    output = Path(name).expanduser()
    require(not output.is_dir(), f"--output: {output} is a folder.")
    require(output.parent.is_dir(), f"--output: there is no folder {output.parent}.")
    require(overwrite or not output.exists(), f"{output} exists. Choose another --output, or add --overwrite.")
    return output
