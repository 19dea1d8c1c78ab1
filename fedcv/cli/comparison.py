"""``fedcv compare`` and ``fedcv report``."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.inspector import ParserInspector
from fedcv.cli.options.studies import MOST_JOBS
from fedcv.errors import FedCVError, require, require_positive
from fedcv.report.build import CONVERGED_WITHIN, build_report
from fedcv.report.formats import as_text
from fedcv.run.configs import find_config, read_config
from fedcv.study.cases import STUDY_FILE, Design
from fedcv.study.design import design_study
from fedcv.study.runner import Runner
from fedcv.study.tuning import edge_warnings
from fedcv.system.console import say


def compare(options: Namespace) -> None:
    require_positive("compare", jobs=options.jobs, threads=options.threads)
    path = find_config(options.study, studies=True)
    root = options.root and Path(options.root).expanduser().resolve()
    require(not root or root.is_dir(), f"--root: there is no folder {root}.")
    content = read_config(path)
    try:
        design = design_study(path.stem, content, options.fit_options, str(root) if root else None, ParserInspector())
    except FedCVError as error:
        raise FedCVError(f"{path}: {error}") from None
    try:
        chosen = [case for case in design.cases if re.search(options.only or "", case.name)]
    except re.error as error:
        raise FedCVError(f"--only is not a regular expression: {error}.") from None
    require(chosen, f"--only: no run's name has {options.only}. The first is {design.cases[0].name}.")
    if options.dry_run:
        rows = {case.row for case in chosen}
        for case in (case for trial in design.trials for case in trial.cases if case.row in rows):
            print(f"{case.row} (trial, {case.repeat}): fedcv fit {' '.join(case.arguments)}")
        for case in chosen:
            print(f"{case.name}: fedcv fit {' '.join(case.arguments)}")
        return

    folder = Path(options.output or f"runs/{path.stem}").expanduser()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # What a first parse imports and works out, every forked run then has at once.
    ParserInspector().names(["--config=clips", "--config=method/fedcvu"])
    jobs = options.jobs or max(1, min(MOST_JOBS, cores // options.threads))
    try:
        failed = Runner(design, folder, options.overwrite).run(jobs, options.threads, {case.folder for case in chosen})
    except KeyboardInterrupt:
        say("Stopped. The same command continues the study.")
        raise
    if len(failed) < len(chosen):
        _show([folder])
    require(not failed, f"{len(failed)} of {len(chosen)} runs failed. The same command tries them again.")


def report(options: Namespace) -> None:
    scores = options.scores and [name.strip() for name in options.scores.split(",")]
    margin = CONVERGED_WITHIN if options.margin is None else options.margin
    _show(options.paths, output=options.output, baseline=options.baseline, scores=scores, margin=margin)


def _show(paths: list[Any], **options: Any) -> None:
    studies = [Path(path).expanduser() for path in paths if (Path(path).expanduser() / STUDY_FILE).exists()]
    notes = [[design.recipe_note(), *edge_warnings(design)] for design in map(Design.load, studies[:1])]
    page, tables = build_report(*paths, **options)
    said = "\n".join(filter(None, chain(*notes)))
    print("\n\n".join([*map(as_text, tables), *filter(None, [said]), f"The report is {page}."]))
