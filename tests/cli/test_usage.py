"""Help and mistakes of usage, which come before PyTorch."""

import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from jsonargparse import Namespace

from fedcv.cli import options, outline
from fedcv.cli.commands import FederatedCLI
from fedcv.cli.usage import screen

WITHOUT_TORCH = """
import sys
from fedcv.cli import main

for command in sys.argv[1:]:
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    assert status == (0 if "--help" in command or command in ("", "--version") else 2), command
    assert "torch" not in sys.modules, command
"""


def test_help_and_mistakes_of_usage_do_not_import_torch():
    helps = ["", "--version", *(f"{name} --help" for name in options.TRAINING_COMMANDS | options.PLAIN_COMMANDS)]
    mistakes = ["train", "predict", "predict a b --top x", "fit", "fit --config", "fit -c fedprox", "join --quorum 1"]
    command = [sys.executable, "-c", WITHOUT_TORCH, *helps, *mistakes, "fit -c demo --mu 1", "test --trainer.round_s 1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert "Did you mean --trainer.callbacks.mu?" in done.stderr and "Did you mean --trainer.rounds?" in done.stderr


def test_every_real_option_is_let_through_and_every_listed_one_is_real():
    class Idle(FederatedCLI):
        def parse_arguments(self, parser, args):
            self.config = Namespace(subcommand="keys")

        def _run_subcommand(self, subcommand):
            pass

    for command in options.TRAINING_COMMANDS:
        real = set(Idle([command]).parser._subcommands_action.choices[command]._option_string_actions)
        for flag in real - {"-h", "--help"}:
            screen([command, flag, "demo"])
        listed = {flag for flag in outline.parser(command)._option_string_actions if "data." not in flag}
        assert {flag for flag in listed if "model." not in flag} <= real


@pytest.mark.parametrize("key", outline.CHOICES)
def test_the_help_lists_a_classs_own_and_inherited_options(key):
    for name, files in outline.CHOICES[key].items():
        expected = set()
        for cls in pkgutil.resolve_name(name).__mro__:
            parameters = inspect.signature(cls).parameters
            expected |= parameters.keys() - {"kwargs"}
            if "kwargs" not in parameters:
                break
        assert outline.described(name, files).keys() == expected
