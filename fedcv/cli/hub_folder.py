"""``fedcv status``, ``cancel``, ``revoke``, ``forget`` and ``rollback``. They need a hub's folder, and no PyTorch."""

import json
import time
from pathlib import Path

from jsonargparse import Namespace

from fedcv.deploy.queue import CANCELLED, FINISHED, PENDING, HubFolder, Job
from fedcv.deploy.status import describe, describe_marked, read_report, status_of
from fedcv.errors import listing, require, suggestion
from fedcv.system.console import say, scores_by_group

_SECONDS_BETWEEN_LOOKS = 0.2


def run(command: str, options: Namespace) -> None:
    folder = HubFolder(Path(options.folder)).existing()
    match command:
        case "status":
            status = status_of(folder)
            print(json.dumps(status) if options.json else "\n".join(describe(status)))
        case "cancel":
            folder.cancel(options.run)
            print(f"Run {options.run} is cancelled.")
        case "rollback":
            print(f"The current model is now that of run {folder.roll_back(options.run)}.")
        case "revoke":
            folder.revoke(options.site)
            print(f"{options.site} can no longer connect. Its models stay; fedcv forget would replace them.")
        case "forget":
            marked = folder.forget(options.site)
            print(f"{options.site} can no longer connect." + " No run has learnt from it." * (not marked))
            status = status_of(folder)
            for job in marked:
                print(describe_marked(status, job.name))


def known_sites(folder: HubFolder, sites: list[str]) -> list[str]:
    """A hub that has never been up knows of none, and will check them itself."""
    require(sites, "--sites names no site.")
    known = read_report(folder)["sites"]
    for site in sites if known else ():
        require(
            site in known, f"--sites: the hub has no site {site}.{suggestion(site, known)} It has {listing(known)}."
        )
    return sites


def queue(folder: HubFolder, job: Job, wait: bool) -> None:
    name = folder.submit(job).name
    print(f"Run {name} is queued. Its folder is {folder.run_dir(name)}.", flush=True)
    if wait:
        _wait(folder, name)
    elif line := _progress(folder, job):
        say(line)


def _progress(folder: HubFolder, job: Job) -> str | None:
    status = status_of(folder, jobs=[job])
    (run,) = status["runs"]
    if not status["hub"]["up"]:
        return f"No hub is up on {folder.path}. The run waits until one is."
    if run["round"]:
        return f"Round {run['round']}/{run['rounds']}"
    return f"Waiting for {listing(run['awaited'])}." if run["awaited"] else None


def _wait(folder: HubFolder, name: str) -> None:
    shown = ""
    while (job := folder.job(name)).state in PENDING:
        if (line := _progress(folder, job)) and line != shown:
            say(shown := line)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    require(job.state != CANCELLED, f"Run {name} was cancelled." + f" {job.reason}" * bool(job.reason))
    require(job.state == FINISHED, f"Run {name} has failed. {job.reason}")
    summary = json.loads((folder.run_dir(name) / "summary.json").read_bytes())
    print(scores_by_group(job.scores))
    for topic, remark in summary["remarks"].items():
        print(f"{topic.capitalize()}: {remark}.")
    print(f"Run {name} has finished, and has learnt from {listing(job.learnt_from)}.")
