"""``fedcv compare`` and ``fedcv report``."""

import os
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.parser import Parser
from fedcv.console import say
from fedcv.errors import FedCVError, listing, require, require_positive
from fedcv.report.build import CONVERGED_WITHIN, build_report
from fedcv.report.formats import as_text
from fedcv.run.configs import find_config, read_config, shipped_configs
from fedcv.study.design import STUDY_FILE, Design, design_study
from fedcv.study.runner import Runner

_MOST_JOBS = 8
FIT_OPTIONS = ("--config", "-c", "--data", "--model", "--trainer")
"""How the options of fit start. After compare's own, they go to every run."""


def compare_parser() -> Parser:
    shipped = listing(name for name in shipped_configs(studies=True))
    parser = Parser(
        description="Run methods, seeds, folds or a grid of options, and report on them. Run it again to resume.",
        epilog="Options of fit, such as --data.path DIR, go to every run.",
    )
    parser.add_argument("study", type=str, help=f"A study's YAML file, or a shipped one: {shipped}.")
    parser.add_argument("-o", "--output", type=str | None, help="The study's folder. By default runs/NAME.")
    parser.add_argument("--root", type=str | None, help="The folder that {root} stands for in the study's options.")
    parser.add_argument("--jobs", type=int | None, help=f"Runs at a time. By default one a core, up to {_MOST_JOBS}.")
    parser.add_argument("--threads", type=int, default=1, help="Threads for each run.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Repeat finished runs whose options, or shipped configs, have changed."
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


def compare(options: Namespace) -> None:
    require_positive("compare", jobs=options.jobs, threads=options.threads)
    path = find_config(options.study, studies=True)
    root = options.root and Path(options.root).expanduser().resolve()
    require(not root or root.is_dir(), f"--root: there is no folder {root}.")
    content = read_config(path)
    try:
        design = design_study(path.stem, content, options.fit_options, str(root) if root else None)
    except FedCVError as error:
        raise FedCVError(f"{path}: {error}") from None
    if options.dry_run:
        print("\n".join(f"{case.row} ({case.repeat}): fedcv fit {' '.join(case.arguments)}" for case in design.cases))
        return

    folder = Path(options.output or f"runs/{path.stem}").expanduser()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs = options.jobs or max(1, min(_MOST_JOBS, cores // options.threads))
    try:
        failed = Runner(design, folder, options.overwrite).run(jobs, options.threads)
    except KeyboardInterrupt:
        say("Stopped. The same command continues the study.")
        raise
    if len(failed) < len(design.cases):
        _show([folder])
    require(not failed, f"{len(failed)} of {len(design.cases)} runs failed. The same command tries them again.")


def report_parser() -> Parser:
    parser = Parser(description="Turn runs or a study into an HTML page, and Markdown, CSV and LaTeX tables.")
    parser.add_argument("paths", type=str, nargs="+", help="A study's folder, or the folders of one or more runs.")
    parser.add_argument("-o", "--output", type=str | None, help="The folder for them. By default PATH/report.")
    parser.add_argument("--baseline", type=str | None, help="The row that the others are compared with.")
    parser.add_argument("--scores", type=str | None, help="The scores to show, joined by commas. The first leads.")
    parser.add_argument(
        "--margin",
        type=float,
        default=CONVERGED_WITHIN,
        help="A run has converged once its score, as a fraction, is this near its best.",
    )
    return parser


def report(options: Namespace) -> None:
    scores = options.scores and [name.strip() for name in options.scores.split(",")]
    _show(options.paths, output=options.output, baseline=options.baseline, scores=scores, margin=options.margin)


def _show(paths: list[Any], **options: Any) -> None:
    studies = [Path(path).expanduser() for path in paths if (Path(path).expanduser() / STUDY_FILE).exists()]
    note = Design.load(studies[0]).recipe_note() if studies else ""
    page, tables = build_report(*paths, **options)
    print("\n\n".join([*map(as_text, tables), *filter(None, [note]), f"The report is {page}."]))
