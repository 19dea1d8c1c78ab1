"""A site's audit log: a line of JSON for every message that has left it. Lines are only ever added.

Each has ``format_version``, ``time``, ``run``, ``message`` and ``bytes``, and ``repeated`` if it was sent again. A
reply has ``round``, ``exchange``, ``query``, ``client``, ``kinds`` (bytes as they travel, and shapes before masking),
``samples``, ``fewest_in_a_row`` (of all sites, behind a row that the server can read) and ``protection``. Any other
message has its whole ``content``.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedcv.errors import listing, require
from fedcv.storage.files import flush, require_format
from fedcv.system.console import format_bytes

FORMAT_VERSION = 1
FILE = "audit.jsonl"

Entry = dict[str, Any]
_ALWAYS = {"time": str, "run": str, "message": str, "bytes": int}
_SUBJECTS = {
    **{"policy": "policy", "offer": "offer", "holdings": "holdings", "about": "status"},
    **{"refused": "refusal", "stopped": "stop", "failed": "stop"},
}


class AuditLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._last: list[Entry] = []

    def note(self, run: str, answer: dict[str, Any]) -> None:
        """Enter a message without tensors, in full."""
        subject = next((_SUBJECTS[key] for key in answer if key in _SUBJECTS), "acknowledgement")
        self.write([{"run": run, "message": subject, "bytes": len(json.dumps(answer)), "content": answer}])

    def repeat(self) -> None:
        """Enter the last message once more, as it is sent again."""
        self.write([entry | {"repeated": True} for entry in self._last])

    def write(self, entries: list[Entry]) -> None:
        """They are on the disk when this returns, and only then may their message leave."""
        self._last = entries
        stamp = {"format_version": FORMAT_VERSION, "time": datetime.now(UTC).isoformat(timespec="milliseconds")}
        lines = "".join(json.dumps(stamp | entry) + "\n" for entry in entries).encode()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            if not (size := file.seek(0, os.SEEK_END)):
                flush(self._path.parent)
            file.seek(max(size - 1, 0))
            file.write(lines if file.read(1) in b"\n" else b"\n" + lines)  # a kill may have cut the last line short
            file.flush()
            os.fsync(file.fileno())


def find_log(path: Path) -> tuple[Path, str | None] | None:
    """The log that a user means by a path, if any, and the run if it is one run's folder."""
    if path.name == FILE and path.is_file():
        return path, None
    if (path / FILE).is_file():
        return path / FILE, None
    if (beside := path.resolve().parent / FILE).is_file() and path.is_dir():
        return beside, path.resolve().name
    below = sorted(path.glob(f"site-*/{FILE}"))
    require(len(below) < 2, f"{path} holds several sites. Give one of {listing(log.parent for log in below)}.")
    return (below[0], None) if below else None


def summarise(path: Path, run: str | None = None) -> tuple[dict[str, Any], list[str]]:
    """What a log holds, by run and by subject, as JSON values and as lines of text."""
    runs: dict[str, dict[str, Any]] = {}
    counts = Counter[str]()
    for entry in _entries(path):
        if entry is None:
            counts["unreadable_lines"] += 1
        elif run in (None, entry["run"]):
            counts.update(messages=1, bytes=entry["bytes"])
            first = {"run": entry["run"], "first": entry["time"], "sent": defaultdict(dict), "refusals": []}
            _add(runs.setdefault(entry["run"], first), entry)
    found = {name: counts[name] for name in ("messages", "bytes", "unreadable_lines")}
    lines = [f"{path}: {found['messages']} messages have left this site, with {format_bytes(found['bytes'])}"]
    lines += [line for each in runs.values() for line in _describe(each)]
    if found["unreadable_lines"]:
        lines.append(
            f"Lines that cannot be read: {found['unreadable_lines']}. A kill leaves one, for an unsent message"
        )
    return {"format_version": FORMAT_VERSION, **found, "runs": list(runs.values())}, lines


def _entries(path: Path) -> Iterator[Entry | None]:
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                entry = json.loads(line)
                version = entry["format_version"]
            except (ValueError, KeyError, TypeError):
                yield None
                continue
            require_format(path, version, FORMAT_VERSION)
            yield entry if all(isinstance(entry.get(key), kind) for key, kind in _ALWAYS.items()) else None


def _add(run: dict[str, Any], entry: Entry) -> None:
    run["last"] = entry["time"]
    if entry["message"] == "refusal":
        run["refusals"].append(entry["content"]["refused"])
    protection = entry.get("protection", [])
    subject = run["sent"][entry.get("query") or entry.get("exchange") or entry["message"]]
    behind = [count for count in (subject.get("fewest_samples"), entry.get("samples")) if count]
    subject["messages"] = subject.get("messages", 0) + 1
    subject["bytes"] = subject.get("bytes", 0) + entry["bytes"]
    subject["fewest_samples"] = min(behind, default=None)
    held = subject.setdefault("protection", None)
    if entry.get("samples"):  # what held for all of those that came from samples
        subject["protection"] = protection if held is None else [name for name in held if name in protection]


def _describe(run: dict[str, Any]) -> Iterator[str]:
    yield f"Run {run['run']}, from {run['first']} to {run['last']}" if run["run"] else "Outside any run"
    width = max(map(len, run["sent"]))
    yield f"  {'':<{width}} {'count':>6} {'size':>9}  behind each"
    for name, sent in run["sent"].items():
        line = f"  {name:<{width}} {sent['messages']:>6} {format_bytes(sent['bytes']):>9}"
        if sent["fewest_samples"]:
            line += f"  {sent['fewest_samples']} samples or more; {listing(sent['protection']) or 'no protection'}"
        yield line
    yield from (f"  Refused: {reason}" for reason in dict.fromkeys(run["refusals"]))
