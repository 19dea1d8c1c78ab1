"""``fedcv predict`` and ``fedcv calibrate``: putting a trained model to use."""

import inspect
import shlex
import sys
from pathlib import Path

from jsonargparse import Namespace

from fedcv.cli.inspection import given_options
from fedcv.cli.options import ANSWER_OPTIONS, CALIBRATED, CLIP_OPTIONS, LAYOUT_OPTIONS, predict_parser
from fedcv.cli.options import calibrate_parser as calibrate_parser
from fedcv.console import say
from fedcv.data.tables import print_table, write_table
from fedcv.devices import choose_device
from fedcv.errors import require
from fedcv.loading import load_model, save_model
from fedcv.video.client import ClipClient

parser = predict_parser


def calibrate(options: Namespace) -> None:
    model, source = load_model(options.run), Path(options.run).expanduser()
    require(isinstance(model, ClipClient), f"Calibration is for video, and {source} holds a {type(model).__name__}.")
    assert isinstance(model, ClipClient)
    default = (source if source.is_dir() else source.parent) / CALIBRATED
    output = _check_output(options.output or str(default), options.overwrite)
    for camera, clips in model.calibrate(options.path, **given_options(options, CLIP_OPTIONS)).items():
        say(f"Calibrated {f'camera {camera}' if camera else 'an unnamed camera'} on {clips} clips.")
    save_model(model, output)
    print(f"To use it: fedcv predict {shlex.quote(str(output))} CLIPS")


def run(options: Namespace) -> None:
    output = None if options.output is None else _check_output(options.output, options.overwrite)
    model = load_model(options.run).to(choose_device(options.device, "--device"))
    given = given_options(options, LAYOUT_OPTIONS | ANSWER_OPTIONS | CLIP_OPTIONS)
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
