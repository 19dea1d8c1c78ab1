"""The commands, and what each takes. Nothing in this folder imports PyTorch, so that help comes at once."""

import difflib
from collections.abc import Callable
from typing import Any

from fedcv.cli.options.serving import calibrate_parser, evaluate_parser, export_parser, inspect_parser, predict_parser
from fedcv.cli.options.sites import FOLDER_COMMANDS, SITE_OPTIONS, hub_parser, keys_parser
from fedcv.cli.options.studies import compare_parser, report_parser
from fedcv.cli.options.video import track_parser
from fedcv.cli.plain import PlainParser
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
