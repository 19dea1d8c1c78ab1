"""The options of the commands that read new data, or apply a stored model to it."""

from typing import Any

from fedcv.cli.options.video import BY_TRACK, RECORDING_OPTIONS, TIMELINE_OPTIONS, UNKNOWN_OPTION
from fedcv.cli.plain import PlainParser

_SEVERAL = list[str | int | float] | str | int | float | None
LAYOUT_OPTIONS: dict[str, tuple[Any, str]] = {
    "views": (list[str] | str | None, "The variables or CSV files that are views, joined by commas."),
    "labels": (str | None, "The variable, CSV file or column with the labels, or none."),
    "mask": (str | None, "The variable that is 1 where a sample has a view."),
    "id_column": (str | None, "The column or variable that names the samples."),
    "samples_in": (str | None, "rows or columns."),
    "skip_columns": (_SEVERAL, "Columns of tables that are not features, joined by commas."),
    "keep_columns": (_SEVERAL, "Columns that are features, though they look like ids, labels or codes."),
    "skip_rows": (_SEVERAL, "Rows that are not samples: lines such as 2-3 or TABLE:2, or their first cells."),
    "missing_values": (_SEVERAL, "What stands for a missing value, such as -999, or COLUMN=99 for one column."),
}
"""How to read multi-view data, where it is not to be inferred. ``fit`` has the same under ``data``."""


def add_options(parser: PlainParser, title: str, options: dict[str, tuple[Any, str]]) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, text) in options.items():
        group.add_argument(f"--{name}", f"--data.{name}", type=kind, help=text)


def _add_encoding(parser: PlainParser) -> None:
    text = "That of a manifest or of CSV files, such as windows-1251. By default UTF-8, or else Windows-1252."
    parser.add_argument("--encoding", "--data.encoding", type=str | None, help=text)


def inspect_parser() -> PlainParser:
    parser = PlainParser(description="Say what a data set holds.")
    parser.add_argument(
        "path", type=str, help="Clips (a manifest or a folder), or multi-view data (.mat, .npz or CSVs)."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    _add_encoding(parser)
    add_options(parser, "Multi-view data", LAYOUT_OPTIONS)
    return parser


CALIBRATED = "calibrated.safetensors"
CLIP_OPTIONS: dict[str, tuple[Any, str]] = {
    "camera": (str | None, "The camera of all these clips, if the data does not say."),
    "skip_unreadable": (bool | None, "true leaves out all missing or damaged clips, and false stops at any."),
}
ANSWER_OPTIONS: dict[str, tuple[Any, str]] = {
    "gallery": (str | None, "For re-identification: the clips to search. By default, the new clips themselves."),
    "top": (int | None, "Rows for each clip. By default 1 label, or 10 matches."),
    **UNKNOWN_OPTION,
}
SCORING_OPTIONS: dict[str, tuple[Any, str]] = {
    "split": (str | None, "train, val, test or all. By default test, if the data marks any clip so."),
    "subjects": (list[str | int] | str | int | None, "Score only these people's clips, joined by commas."),
    "calibrate": (bool | None, "Fit new cameras' norms to these clips, without labels. By default, if the run did."),
}
EXPORT_OPTIONS: dict[str, tuple[Any, str]] = {
    "camera": (str | None, "For a calibrated model: the camera whose norm goes into the file."),
    "with_encoder": (
        bool | None,
        "Whether the input is frames, not latents. By default, if the encoder has no weights.",
    ),
    **UNKNOWN_OPTION,
}
_CLIENT = "Use this client's own model, and not the global one. Give its name or its id."
_RUN, _DEVICE = "A finished run's folder, or a model's file.", "Where the model runs: cpu, cuda, or auto."


def _model_parser(description: str, output: str, options: dict[str, tuple[Any, str]]) -> PlainParser:
    parser = PlainParser(description=description)
    parser.add_argument("run", type=str, help=_RUN)
    parser.add_argument(
        "path", type=str, help="The new data: any form that fit reads, or loose clips. It needs no labels."
    )
    parser.add_argument("-o", "--output", type=str | None, help=output)
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    _add_encoding(parser)
    add_options(parser, "Clips", options)
    return parser


def calibrate_parser() -> PlainParser:
    output = f"The model to write. By default {CALIBRATED}, beside the model that was read."
    return _model_parser("Fit new cameras' normalisation to their unlabelled clips.", output, CLIP_OPTIONS)


def predict_parser() -> PlainParser:
    output = "The CSV to write, or for a stream the lines of JSON. By default, standard output."
    parser = _model_parser("Apply a trained model to new data, and write CSV.", output, ANSWER_OPTIONS | CLIP_OPTIONS)
    parser.add_argument("--device", type=str, default="auto", help=_DEVICE)
    parser.add_argument("--client", type=str | None, help=_CLIENT)
    parser.add_argument(
        "--timeline", action="store_true", help="Find the events in untrimmed recordings, a stream or a device."
    )
    parser.add_argument("--by_track", action="store_true", help=BY_TRACK)
    parser.add_argument("--picture", type=str | None, help="Also draw the timeline, as .png, .svg or .pdf.")
    add_options(parser, "Recordings and streams", TIMELINE_OPTIONS | RECORDING_OPTIONS)
    add_options(parser, "Multi-view data", LAYOUT_OPTIONS)
    return parser


def evaluate_parser() -> PlainParser:
    parser = PlainParser(description="Score a trained model on new labelled data: overall, by class and by camera.")
    run = "A run's folder, to score as that run did; or a model's file, to score what predict gives."
    parser.add_argument("run", type=str, help=run)
    parser.add_argument("path", type=str, help="The labelled data: any form that fit reads, or label/clip folders.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--device", type=str, default="auto", help=_DEVICE)
    parser.add_argument("--client", type=str | None, help=_CLIENT)
    _add_encoding(parser)
    add_options(parser, "Clips", CLIP_OPTIONS | SCORING_OPTIONS)
    add_options(parser, "Multi-view data", LAYOUT_OPTIONS)
    return parser


def export_parser() -> PlainParser:
    parser = PlainParser(description="Write a trained model as ONNX, after checking it under onnxruntime.")
    parser.add_argument("run", type=str, help=_RUN)
    parser.add_argument("-o", "--output", type=str, default="model.onnx", help="The file to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    parser.add_argument("--client", type=str | None, help=_CLIENT)
    add_options(parser, "Clips", EXPORT_OPTIONS)
    return parser
