"""The options of the commands for real sites and their hub."""

from functools import partial
from typing import Any

from fedcv.cli.plain import PlainParser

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
