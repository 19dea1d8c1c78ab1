"""Commands that were written when ``--config multiview`` trained a network keep training it."""

from contextlib import suppress
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.parser import protection
from fedcv.errors import FedCVError
from fedcv.system.console import say

_MODEL, _CALLBACK = "CCAClient", "CCAClustering"
_UNUSED = dict.fromkeys(("local_epochs", "local_steps", "gradient_clip_val", "monitor"))
_UNUSED |= {"participation": 1, "lr_schedule": "constant", "lr_scale": 1, "warmup_rounds": 0}
"""The trainer's options that only training reads, with their defaults."""


def parse_either_way(parser: Any, command: Any, arguments: list[str]) -> Namespace:
    """Parse under the present defaults; or under the former ones, if the options only make sense there."""
    if command is None or arguments[0] not in ("fit", "serve", "join"):
        return parser.parse_args(arguments)
    plain = [word for word in arguments if not word.startswith("--print_config")]
    try:
        parsed = parser.parse_args(plain)
    except FedCVError:
        parsed = None
    if parsed is None or _trains_the_solver(parsed[arguments[0]]):
        command.former_defaults = True
        with suppress(FedCVError):
            if not _is(_MODEL, (former := parser.parse_args(plain))[arguments[0]].get("model")):
                say("These options are for training a network, so the recipe is method/h2_fast, not method/cca.")
                return former if plain == arguments else parser.parse_args(arguments)
        command.former_defaults = False
    return parsed if parsed is not None and plain == arguments else parser.parse_args(arguments)


def _trains_the_solver(options: Namespace) -> bool:
    """Whether the default recipe's model, or its callback, is beside something that it cannot work with."""
    trainer = options.trainer
    solves = [_is(_CALLBACK, callback) for callback in trainer.callbacks or () if not protection(callback)]
    if not _is(_MODEL, options.get("model")):
        return any(solves)
    trains = any(phase.get("train", True) for phase in trainer.phases or [{}])
    trains |= any(trainer[name] != default for name, default in _UNUSED.items())
    return trains or solves != [True] or bool(options.get("data.init_args.supervised"))


def _is(name: str, spec: Any) -> bool:
    return spec is not None and str(spec.get("class_path")).endswith(f".{name}")
