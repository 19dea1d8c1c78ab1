"""What each command takes. Nothing here imports PyTorch, so that help comes at once."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import Any

from fedcv.cli.plain import PlainParser
from fedcv.cli.video_options import BY_TRACK, RECORDING_OPTIONS, TIMELINE_OPTIONS, UNKNOWN_OPTION, track_parser
from fedcv.errors import listing
from fedcv.run.configs import shipped_configs
from fedcv.system.version import __version__

_EXAMPLES = """
Examples: "fedcv fit --config demo --config method/fedcvu" needs no data.
"fedcv fit --config clips --config method/fedcvu --data.path clips.csv --data.unseen_cameras [4,5]" trains on yours.
"fedcv fit --config multiview --data.path views/ --model.num_clusters 8" clusters multi-view data.
"fedcv fit --config runs/a/config.yaml --ckpt_path last" resumes.
"fedcv compare study/nixmas --data.path nixmas/" runs a whole comparison, and reports on it.
"fedcv serve" and "fedcv join" take the same configs as fit, and run them across machines.
"fedcv hub" and "fedcv join --stay" keep a federation standing, and "fedcv submit" gives it runs.
"""
PROGRAM = {
    "prog": "fedcv",
    "description": "Federated learning for cameras and other multi-view data.",
    "version": __version__,
    "epilog": _EXAMPLES,
}
NO_MODEL = "No model is set. Start with a data config, such as --config demo or clips."


def config_help() -> str:
    return f"A YAML file or a shipped config. Later ones win. Shipped: {', '.join(shipped_configs())}."


def no_such_option(name: str, known: dict[str, str]) -> str:
    """``known`` has options' whole names, by their last parts."""
    near = difflib.get_close_matches(name.rpartition(".")[2], known, n=1)
    return f"There is no option {name}." + (f" Did you mean --{known[near[0]]}?" if near else "")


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


MOST_JOBS = 8
FIT_OPTIONS = ("--config", "-c", "--data", "--model", "--trainer")
"""How the options of fit start. After compare's own, they go to every run."""


def compare_parser() -> PlainParser:
    shipped = listing(name for name in shipped_configs(studies=True))
    parser = PlainParser(
        description="Run methods, seeds, folds or a grid of options, and report on them. Run it again to resume.",
        epilog="Options of fit, such as --data.path DIR, go to every run.",
    )
    parser.add_argument("study", type=str, help=f"A study's YAML file, or a shipped one: {shipped}.")
    parser.add_argument("-o", "--output", type=str | None, help="The study's folder. By default runs/NAME.")
    parser.add_argument("--root", type=str | None, help="The folder that {root} stands for in the study's options.")
    parser.add_argument("--jobs", type=int | None, help=f"Runs at a time. By default one a core, up to {MOST_JOBS}.")
    parser.add_argument("--threads", type=int, default=1, help="Threads for each run.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Repeat finished runs whose options, or shipped configs, have changed."
    )
    parser.add_argument(
        "--only",
        type=str | None,
        help="Run a part: a regular expression, sought in each run's name as --dry_run has it.",
    )
    parser.add_argument("--dry_run", action="store_true", help="List the runs, and start none.")
    return parser


def split_fit_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Compare's own arguments, and those for its runs."""
    own: list[str] = []
    passed: list[str] = []
    words = iter(arguments)
    for word in words:
        if word.partition("=")[0].partition(".")[0] in FIT_OPTIONS:
            passed += [word] if "=" in word else [word, next(words, "")]
        else:
            own.append(word)
    return own, passed


def report_parser() -> PlainParser:
    parser = PlainParser(description="Turn runs or a study into an HTML page, and Markdown, CSV and LaTeX tables.")
    parser.add_argument("paths", type=str, nargs="+", help="A study's folder, or the folders of one or more runs.")
    parser.add_argument("-o", "--output", type=str | None, help="The folder for them. By default PATH/report.")
    parser.add_argument("--baseline", type=str | None, help="The row that the others are compared with.")
    parser.add_argument("--scores", type=str | None, help="The scores to show, joined by commas. The first leads.")
    parser.add_argument(
        "--margin",
        type=float | None,
        help="A run has converged once its score, as a fraction, is this near its best. By default 0.01.",
    )
    return parser


_KEYS = "The folder that fedcv keys made for this machine."
_INSECURE = "No TLS and no keys: anyone on the network can read the traffic and pose as a site or as the server."
_EMBEDDINGS = "Send the server what a ranking needs: each test clip's embedding. The server and all sites must set it."
_ALLOW = (
    "What may leave this site beyond the default, joined by commas: single_replies, which need no secure sum, and "
    "samples, which lifts the minimum count. Like --minimum_count, it cannot be set in a config."
)
_CLASSES = "With --stay: the classes that a run may name besides fedcv's own, as whole paths joined by commas."
_MODELS = "With --stay: the pretrained models that a run may download or read, joined by commas. By default none."
_EPSILON = "Take only runs with method/dp_sample, and let each record spend at most this ε over all of them."
_QUORUM = "The share of training sites needed to continue after that."
_LISTENING: dict[str, dict[str, Any]] = {
    "address": {"type": str | None, "help": "Where to listen, such as 0.0.0.0:9092."},
    "keys": {"type": str | None, "help": _KEYS},
    "insecure": {"action": "store_true", "help": _INSECURE},
    "sites": {"type": str | None, "help": "With --insecure: the sites' names, joined by commas."},
    "timeout": {"type": float, "default": 300.0, "help": "Seconds to wait for a site's answer."},
}
SITE_OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "serve": {
        **_LISTENING,
        "quorum": {"type": float, "default": 0.5, "help": _QUORUM},
        "send_embeddings": {"action": "store_true", "help": _EMBEDDINGS},
    },
    "join": {
        "address": {"type": str | None, "help": "The server, such as server.example.org:9092."},
        "keys": {"type": str | None, "help": _KEYS},
        "stay": {
            "action": "store_true",
            "help": "Serve run after run of a hub. Give only this site's data and device.",
        },
        "send_embeddings": {"action": "store_true", "help": _EMBEDDINGS},
        "insecure": {"action": "store_true", "help": _INSECURE},
        "name": {"type": str | None, "help": "With --insecure: this site's name."},
        "allow": {"type": str | None, "help": _ALLOW},
        "minimum_count": {"type": int | None, "help": "The fewest samples behind what the server reads. At least 5."},
        "epsilon": {"type": float | None, "help": _EPSILON},
        "delta": {"type": float | None, "help": "With --epsilon: the most δ over all runs. By default 1e-4."},
        "allow_classes": {"type": str | None, "help": _CLASSES},
        "allow_models": {"type": str | None, "help": _MODELS},
    },
    "submit": {
        "name": {"type": str | None, "help": "The run's name. By default its number."},
        "sites": {"type": str | None, "help": "The sites that take part, joined by commas. By default all."},
        "wait": {"action": "store_true", "help": "Wait for the run's end, and print its scores."},
        "send_embeddings": {"action": "store_true", "help": _EMBEDDINGS},
    },
}
OPERATORS_OWN = {
    **{"allow": str, "allow_classes": str, "allow_models": str},
    **{"minimum_count": int, "epsilon": float, "delta": float},
}
"""The options of ``join`` that no config may set, with their types."""
HUB_FOLDER = "The hub's folder."


def hub_parser() -> PlainParser:
    parser = PlainParser(description="Keep a federation of real sites standing, and run what is submitted to it.")
    parser.add_argument("folder", type=str, help="For its queue, runs and status. Whoever may write there may submit.")
    for name, how in _LISTENING.items():
        parser.add_argument(f"--{name}", **how)
    parser.add_argument("--quorum", type=float, default=1.0, help=_QUORUM)
    return parser


def _folder_parser(description: str, *more: str, **how: Any) -> PlainParser:
    parser = PlainParser(description=description)
    parser.add_argument("folder", type=str, help=HUB_FOLDER)
    parser.add_argument(*more, **how)
    return parser


_A_RUN, _A_SITE = ({"type": str, "help": f"The {what}'s name."} for what in ("run", "site"))
_EARLIER = "The run whose model it is to be. By default the last one before the current."
FOLDER_COMMANDS = {
    "status": partial(
        _folder_parser, "Show a hub's sites and runs.", "--json", action="store_true", help="Print one JSON object."
    ),
    "cancel": partial(_folder_parser, "Cancel a hub's run.", "run", **_A_RUN),
    "rollback": partial(_folder_parser, "Change a hub's current model.", "run", type=str, nargs="?", help=_EARLIER),
    "revoke": partial(_folder_parser, "Remove a site from a hub.", "site", **_A_SITE),
    "forget": partial(_folder_parser, "Remove a site, and replace the models that learnt from it.", "site", **_A_SITE),
}
"""Those that need only a hub's folder."""


def keys_parser() -> PlainParser:
    parser = PlainParser(description="Make the certificate and the keys for real sites. Run it again to add sites.")
    parser.add_argument("folder", type=str, help="It gets a folder for the server, each site, and their authority.")
    parser.add_argument("--host", type=str | None, help="The server's names or addresses, joined by commas.")
    parser.add_argument("--sites", type=str | None, help="The sites' names, joined by commas.")
    return parser


_CONFIGS = "--config DATA [--config METHOD ...] [options]"
TRAINING_COMMANDS = {
    "fit": {"description": "Train a federation.", "usage": f"fedcv fit {_CONFIGS}", "epilog": _EXAMPLES},
    "test": {
        "description": "Score a run's checkpoint, without changing the run.",
        "usage": "fedcv test --config RUN/config.yaml [options]",
    },
    "serve": {
        "description": "Be the server of real sites. It reads no data.",
        "usage": f"fedcv serve --address HOST:PORT --keys DIR {_CONFIGS}",
    },
    "join": {
        "description": "Be a real site, for one run or, with --stay, for all of a hub's.",
        "usage": f"fedcv join --address HOST:PORT --keys DIR (--stay --data.path PATH | {_CONFIGS})",
    },
    "submit": {"description": "Check a run, and queue it at a hub.", "usage": f"fedcv submit FOLDER {_CONFIGS}"},
}
_REPORT = {"report": {"type": bool, "default": True, "help": "Write the run's report when it is over."}}
OWN_OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "fit": _REPORT,
    "test": {"json": {"action": "store_true", "help": "Print one JSON object."}},
    "serve": SITE_OPTIONS["serve"] | _REPORT,
    "join": SITE_OPTIONS["join"],
    "submit": SITE_OPTIONS["submit"],
}
"""Those of the training commands that belong to no class."""
PLAIN_COMMANDS: dict[str, Callable[[], PlainParser]] = {
    "predict": predict_parser,
    "track": track_parser,
    "evaluate": evaluate_parser,
    "export": export_parser,
    "calibrate": calibrate_parser,
    "inspect": inspect_parser,
    "compare": compare_parser,
    "report": report_parser,
    "keys": keys_parser,
    "hub": hub_parser,
    **FOLDER_COMMANDS,
}
"""Those that need no trainer."""
