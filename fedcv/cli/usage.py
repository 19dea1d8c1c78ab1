"""Help and mistakes of usage, answered before PyTorch is imported."""

import re

from fedcv.cli import options, outline
from fedcv.cli.options.studies import split_fit_options
from fedcv.cli.plain import PlainParser
from fedcv.errors import FedCVError, require
from fedcv.run.configs import find_config


def screen(arguments: list[str]) -> None:
    """Print the help and exit, or raise a mistake, or return. What depends on a config's classes is left for later."""
    command, words = arguments[0], arguments[1:]
    if command not in options.TRAINING_COMMANDS:
        parser = PlainParser(**options.PROGRAM)
        commands = parser.add_subcommands()
        parsers = {name: PlainParser(**text) for name, text in options.TRAINING_COMMANDS.items()}
        for name, each in (parsers | {name: make() for name, make in options.PLAIN_COMMANDS.items()}).items():
            commands.add_subcommand(name, each, help=each.description)
        parser.parse_args(split_fit_options(arguments)[0] if command == "compare" else arguments)
        return
    described = outline.parser(command)
    if {"-h", "--help"} & set(words):
        described.print_help()
        raise SystemExit(0)
    known = [flag.removeprefix("--") for flag in described._option_string_actions]
    for word, following in zip(words, [*words[1:], None], strict=False):
        flag, equals, value = word.partition("=")
        if flag in ("-c", "--config"):
            require(equals or following is not None, f"{flag} needs a YAML file, or the name of a shipped config.")
            find_config(value if equals else str(following))
        elif flag.startswith("--") and " " not in word and not _may_exist(flag[2:], known):
            raise FedCVError(options.no_such_option(flag[2:], outline.option_names(command)))
    require(words, options.NO_MODEL)


def _may_exist(name: str, known: list[str]) -> bool:
    """The classes that configs choose have options of their own, and any option may be abbreviated."""
    parts = re.split("[.+:]", name)
    start = ".".join(parts[:2]) if parts[0] == "trainer" else parts[0]
    return any(option.startswith(start) for option in known)
