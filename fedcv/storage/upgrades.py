"""Bringing what earlier releases stored up to the form that the code reads. The files themselves stay as they are."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any


def upgrade_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    versions = state["server"]["catalogue"]
    versions.setdefault("frozen", [])  # its frozen parameters keep travelling in every round
    if "LabelsFirst" in state["identity"]["callbacks"]:  # which held clients back by giving them nothing to train
        versions["parts"] = {client_id: part for client_id, part in versions["parts"].items() if part[0]}
    if "roster" in state and "contributed" not in state:  # any site that trains may have taken part in any round
        trainers = [site for site, own in state["roster"]["sites"].items() if any(row[1] for row in own["holdings"])]
        state |= {"contributed": dict.fromkeys(trainers, range(1, state["server"]["round"] + 1)), "missed": {}}
    for name, saved in zip(state["identity"]["callbacks"], state["server"]["callbacks"], strict=True):
        if name == "CCAClustering":
            saved.setdefault("clients", sorted(saved["held"]))
        elif "unpaid_rounds" in saved:  # differential privacy, whose shares of noise counted clients
            saved.setdefault("against_a_site", False)
        elif name == "Ridge" and "targets" in saved.get("problem", ()):
            targets = saved["problem"]["targets"]
            saved["problem"] = {"stand_ins": targets.T[:0], "stand_in_weights": targets[:0, 0]} | saved["problem"]
        elif name == "Calibrate":
            saved |= {"joint": {}, "joint_samples": 0} | saved
        elif "last_selected" in saved:  # SLA, whose weak blocks took no turns
            saved |= {"last_weak": {}, "unspent": 0.0} | saved
    return state


def personal_groups(summary: dict[str, Any]) -> list[str]:
    """The groups that were scored with clients' own models. A summary without the list shows it by withheld tensors."""
    return summary.get("personal", ["seen"] * ("down/mask" in summary["bytes_by_kind"]))


def first_config_parts(name: str) -> Iterator[dict[str, Any]]:
    """A shipped config as the first release read it: its options in order, with those of each ``include``.

    That release's studies recorded one digest of the user's options and the shipped ones together. So it takes these
    to tell whether the user's part has changed since.
    """
    options: dict[str, Any] = {}
    for key, value in _first_configs().get(name, {}).items():
        if key != "include":
            options[key] = value
            continue
        yield options
        options = {}
        for included in value if isinstance(value, list) else [value]:
            yield from first_config_parts(included)
    yield options


@cache
def _first_configs() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("configs-0.1.0.json").read_text(encoding="utf-8"))
