"""``fedcv predict`` and ``fedcv calibrate``: putting a trained model to use."""

import inspect
import json
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.inspection import given_options
from fedcv.cli.options.serving import ANSWER_OPTIONS, CALIBRATED, CLIP_OPTIONS, LAYOUT_OPTIONS, predict_parser
from fedcv.cli.options.video import RECORDING_OPTIONS, TIMELINE_OPTIONS
from fedcv.cli.outputs import check_output, write_rows
from fedcv.data.tables import read_number
from fedcv.errors import require
from fedcv.module import ClientModule
from fedcv.serving.loading import load_model, save_model
from fedcv.system.console import say
from fedcv.system.devices import choose_device
from fedcv.video.io.addresses import is_live
from fedcv.video.models.action import ActionClient
from fedcv.video.models.client import ClipClient
from fedcv.video.models.reid import ReIDClient
from fedcv.video.serving.sightings import find_sightings
from fedcv.video.serving.timeline.picture import check_suffix

parser = predict_parser


def calibrate(options: Namespace) -> None:
    model, source = load_model(options.run), Path(options.run).expanduser()
    require(isinstance(model, ClipClient), f"Calibration is for video, and {source} holds a {type(model).__name__}.")
    assert isinstance(model, ClipClient)
    default = (source if source.is_dir() else source.parent) / CALIBRATED
    output = check_output(options.output or str(default), options)
    for camera, clips in model.calibrate(options.path, **given_options(options, CLIP_OPTIONS)).items():
        say(f"Calibrated {f'camera {camera}' if camera else 'an unnamed camera'} on {clips} clips.")
    save_model(model, output)
    print(f"To use it: fedcv predict {shlex.quote(str(output))} CLIPS")


def run(options: Namespace) -> None:
    output = None if options.output is None else check_output(options.output, options)
    live = is_live(options.path)
    require(options.timeline or not live, "A stream or a device needs --timeline.")
    for name in () if options.timeline else given_options(options, [*TIMELINE_OPTIONS, "picture"]):
        require(False, f"--{name} needs --timeline.")
    for name in given_options(options, ("picture", "frame_rate") if live else ("seconds",)):
        require(False, f"--{name} is {'not ' * live}for a stream or a device.")
    picture = None if options.picture is None else check_output(options.picture, options, "--picture")
    if picture:
        check_suffix(picture)
        require(not output or picture.resolve() != output.resolve(), "--picture and --output are the same file.")
    model = load_model(options.run, client=options.client).to(choose_device(options.device, "--device"))
    if not options.timeline:
        _write(_answers(model, options), output)
        return

    require(isinstance(model, ActionClient), f"--timeline is for actions, and the model is a {type(model).__name__}.")
    assert isinstance(model, ActionClient)
    for name in given_options(options, [*LAYOUT_OPTIONS, "gallery", "top"]):
        require(False, f"--{name} does not apply to a timeline.")
    given = given_options(options, [*TIMELINE_OPTIONS, *RECORDING_OPTIONS, "camera", "unknown"])
    if "windows" in given:
        given["windows"] = _seconds(given["windows"])
    if live:
        _write_as_they_come(model.watch(options.path, by_track=options.by_track, **given), output)
        return
    timeline = model.timeline(options.path, by_track=options.by_track, **given)
    read = [found for found in timeline.recordings if found.end > found.start]
    if read:
        _write(timeline.columns(), output)
    if read and picture:
        timeline.draw(picture)
    if faults := timeline.faults:
        text = "\n  ".join(f"{name}: {fault}" for name, fault in faults.items())
        text = f"Not read to the end ({len(faults)} of {len(timeline.recordings)}):\n  {text}"
        require(read, text)
        require(options.skip_unreadable, f"{text}\nAll events before these faults, and in other files, were written.")
        say(text)


def options_for(model: object, method: Callable[..., Any], options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of these options that were given. One that the model's method does not take is refused."""
    given = given_options(options, names)
    for name in given.keys() - inspect.signature(method).parameters.keys():
        require(False, f"--{name} does not apply to this run's model, {type(model).__name__}.")
    return given


def _seconds(given: list[float] | float | str) -> list[float]:
    parts = given if isinstance(given, list) else str(given).split(",")
    return [read_number(str(part).strip(), "--windows") for part in parts]


def _answers(model: ClientModule, options: Namespace) -> dict[str, list[Any]]:
    path, names = Path(options.path).expanduser(), LAYOUT_OPTIONS | ANSWER_OPTIONS | CLIP_OPTIONS
    if options.by_track:
        searches = isinstance(model, ReIDClient) and options.gallery
        require(searches, "--by_track needs --timeline; or a model for re-identification, and recordings as --gallery.")
        assert isinstance(model, ReIDClient)
        return find_sightings(model, path, **options_for(model, find_sightings, options, names | RECORDING_OPTIONS))
    for name in given_options(options, RECORDING_OPTIONS):
        require(False, f"--{name} needs {'--by_track' if name == 'detector' else '--timeline'}.")
    return model.predict(path, **options_for(model, model.predict, options, names))


def _write(columns: dict[str, list[Any]], output: Path | None) -> None:
    write_rows(list(columns), zip(*columns.values(), strict=True), output)


def _write_as_they_come(records: Iterable[dict[str, Any]], output: Path | None) -> None:
    """An old file stays as it is if the camera cannot be reached."""
    with ExitStack() as opened:
        file = None if output else sys.stdout
        for record in records:
            file = file or opened.enter_context(Path(output or "").open("w", encoding="utf-8"))
            print(json.dumps(record), file=file, flush=True)
        if output and not file:
            output.write_bytes(b"")
