"""The options of ``compare`` and ``report``."""

from fedcv.cli.plain import PlainParser
from fedcv.errors import listing
from fedcv.run.configs import shipped_configs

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
