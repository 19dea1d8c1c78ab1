"""``fedcv predict``: a trained model's answers for new data, as CSV."""

import inspect
import sys
from pathlib import Path

from jsonargparse import Namespace

from fedcv.cli.inspection import LAYOUT_OPTIONS, add_layout_options
from fedcv.cli.parser import Parser
from fedcv.console import say
from fedcv.errors import require
from fedcv.loading import load_model
from fedcv.tables import print_table, write_table


def parser() -> Parser:
    parser = Parser(description="Apply a trained model to new data, and write CSV.")
    parser.add_argument("run", type=str, help="A finished run's folder, or its model.safetensors.")
    parser.add_argument("path", type=str, help="The new data, in any form that fit reads. It needs no labels.")
    parser.add_argument("-o", "--output", type=str | None, help="The CSV to write. By default, standard output.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    add_layout_options(parser)
    return parser


def run(options: Namespace) -> None:
    output = check_output(options)
    model = load_model(options.run)
    given = {name: options[name] for name in LAYOUT_OPTIONS if options[name] is not None}
    for name in given.keys() - inspect.signature(model.predict).parameters.keys():
        require(False, f"--{name} does not apply to this run's model, {type(model).__name__}.")
    columns = model.predict(Path(options.path).expanduser(), **given)
    rows = list(zip(*columns.values(), strict=True))
    if output is None:
        print_table(sys.stdout, list(columns), rows)
    else:
        write_table(output, list(columns), rows)
        say(f"Wrote {len(rows)} rows to {output}.")


def check_output(options: Namespace) -> Path | None:
    """Before the work starts, so that none is wasted."""
    if options.output is None:
        return None
    output = Path(options.output).expanduser()
    require(not output.is_dir(), f"--output: {output} is a folder.")
    require(output.parent.is_dir(), f"--output: there is no folder {output.parent}.")
    require(options.overwrite or not output.exists(), f"{output} exists. Choose another --output, or add --overwrite.")
    return output
