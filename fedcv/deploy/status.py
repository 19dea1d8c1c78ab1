"""How a hub's sites and runs stand: for people, for scripts, and for Prometheus. Nothing here imports PyTorch."""

import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from fedcv.deploy.queue import CANCELLED, FAILED, FORMAT_VERSION, RUNNING, STATES, HubFolder, Job
from fedcv.errors import FedCVError, listing
from fedcv.storage.files import read_json
from fedcv.system.console import text_table

Status = dict[str, Any]
UNSEEN = {"connected": False, "last_seen": None, "version": None, "samples": None, "budget_left": None}
_SECONDS_UNTIL_DOWN = 30
_SCORES_SHOWN = 3


def read_report(folder: HubFolder) -> dict[str, Any]:
    """What the hub has last written: whether it is ``up``, when that was, its ``sites`` by name, and its ``run``."""
    never: dict[str, Any] = {"up": False, "updated": None, "sites": {}, "run": {}}
    return read_json(folder.status, FORMAT_VERSION) if folder.status.exists() else never


def status_of(folder: HubFolder, report: dict[str, Any] | None = None, jobs: list[Job] | None = None) -> Status:
    report, removed = report or read_report(folder), folder.removed()
    up = report["up"] and time.time() - _seconds(report["updated"]) < _SECONDS_UNTIL_DOWN

    def site(name: str, known: dict[str, Any]) -> dict[str, Any]:
        return {"name": name} | known | {"connected": up and known["connected"]}

    def run(job: Job) -> dict[str, Any]:
        shown = "name", "state", "reason", "submitted", "name_at_sites", "round", "rounds", "scores", "init_from"
        lineage = "learnt_from", "forgotten", "replaces", "replaced_by"
        found = {key: getattr(job, key) for key in (*shown, *lineage)}
        found |= {"folder": str(folder.run_dir(job.name)), "sites": job.members or job.sites, "awaited": []}
        if job.state == RUNNING and report["run"].get("name") == job.name:
            found |= report["run"] | ({} if up else {"awaited": []})
        return found

    return {
        "format_version": FORMAT_VERSION,
        "hub": {"up": up, "updated": report["updated"]},
        "current": folder.current,
        "sites": [site(name, known) for name, known in report["sites"].items() if name not in removed],
        "removed": [{"name": name, "forgotten": forgotten} for name, forgotten in sorted(removed.items())],
        "runs": [run(job) for job in (folder.jobs() if jobs is None else jobs)],
    }


def describe(status: Status) -> Iterator[str]:
    up, updated = status["hub"]["up"], status["hub"]["updated"]
    yield "The hub is up." if up else "The hub is down." + f" It last wrote at {updated}." * bool(updated)
    if status["sites"]:
        header = "site", "connected", "last seen", "version", "samples", "budget left"
        yield "\n" + text_table(header, map(_site_row, status["sites"]))
    for site in status["removed"]:
        yield f"{site['name']} is {'forgotten' if site['forgotten'] else 'revoked'}."
    if status["runs"]:
        yield "\n" + text_table(["run", "state", "round", "scores"], map(_run_row, status["runs"])) + "\n"
    for run in status["runs"]:
        if run["awaited"]:
            yield f"Run {run['name']} is waiting for {listing(run['awaited'])}."
        if run["reason"]:
            yield f"Run {run['name']}: {run['reason']}"
        if run["forgotten"]:
            yield describe_marked(status, run["name"])
    if current := status["current"]:
        marked = any(run["forgotten"] for run in status["runs"] if run["name"] == current)
        yield f"The current model is that of run {current}." + " It has learnt from a forgotten site." * marked


def describe_marked(status: Status, name: str) -> str:
    """A run that has learnt from a forgotten site, and how its latest replacement stands."""
    runs = {run["name"]: run for run in status["runs"]}
    last = run = runs[name]
    while last["replaced_by"] in runs:
        last = runs[last["replaced_by"]]
    fact = f"{run['folder']} has learnt from {listing(run['forgotten'])}, which is forgotten."
    if last is not run and last["state"] in (FAILED, CANCELLED):
        return f"{fact} Run {last['name']} has not replaced it. To try again, repeat fedcv forget."
    return fact + f" Run {last['name']} replaces it." * (last is not run)


def _site_row(site: dict[str, Any]) -> list[str]:
    left = "" if site["budget_left"] is None else f"{site['budget_left']:.0%}"
    told = ("" if site[key] is None else str(site[key]) for key in ("version", "samples"))
    return [site["name"], "yes" if site["connected"] else "no", site["last_seen"] or "never", *told, left]


def _run_row(run: dict[str, Any]) -> list[str]:
    scores = [f"{name} {value:.3f}" for name, value in run["scores"].items()]
    return [run["name"], run["state"], f"{run['round']}/{run['rounds']}", ", ".join(scores[:_SCORES_SHOWN])]


def write_metrics(folder: HubFolder, status: Status) -> None:
    """For the textfile collector of Prometheus's node exporter."""
    try:
        from prometheus_client import CollectorRegistry, Gauge, write_to_textfile
    except ModuleNotFoundError as error:
        raise FedCVError("A hub needs prometheus-client: pip install 'fedcv[flower]'.") from error
    registry, runs = CollectorRegistry(), status["runs"]

    def gauge(name: str, text: str, labels: list[str], rows: list[tuple[Any, ...]]) -> None:
        metric = Gauge(f"fedcv_{name}", text, labels, registry=registry)
        for *values, number in rows:
            if number is not None:
                (metric.labels(*values) if labels else metric).set(number)

    def by_site(key: str) -> list[tuple[str, Any]]:
        return [(site["name"], site[key]) for site in status["sites"]]

    gauge("hub_up", "Whether the hub was up when it wrote this.", [], [(status["hub"]["up"],)])
    gauge("hub_updated_seconds", "When that was.", [], [(_seconds(status["hub"]["updated"]),)])
    gauge("site_connected", "Whether a site is connected.", ["site"], by_site("connected"))
    seen = [(name, when and _seconds(when)) for name, when in by_site("last_seen")]
    gauge("site_last_seen_seconds", "When a site was last heard from.", ["site"], seen)
    gauge("site_samples", "A site's training samples in its last run.", ["site"], by_site("samples"))
    gauge("site_budget_left", "The mean share of budget that its records have.", ["site"], by_site("budget_left"))
    gauge("runs", "Runs in each state.", ["state"], [(s, sum(run["state"] == s for run in runs)) for s in STATES])
    live = [run for run in runs if run["state"] == RUNNING or run["name"] == status["current"]]
    rounds = [(run["name"], run["round"]) for run in live]
    gauge("run_round", "The round of the running run, and of the current one.", ["run"], rounds)
    scores = [(run["name"], *score) for run in live for score in run["scores"].items()]
    gauge("run_score", "Their latest scores.", ["run", "score"], scores)
    awaited = [(run["name"], site, 1) for run in live for site in run["awaited"]]
    gauge("run_awaits", "The sites that a run is waiting for.", ["run", "site"], awaited)
    write_to_textfile(str(folder.metrics), registry)


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
