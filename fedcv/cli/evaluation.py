"""``fedcv evaluate``: a stored model's scores on new labelled data."""

import json
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.options.serving import CLIP_OPTIONS, LAYOUT_OPTIONS, SCORING_OPTIONS
from fedcv.cli.prediction import options_for
from fedcv.errors import listing
from fedcv.serving.loading import load_model
from fedcv.storage.finished import find_model
from fedcv.system.console import say, score_table
from fedcv.system.devices import choose_device
from fedcv.video.models.client import ClipClient
from fedcv.video.serving.evaluation import Scoring


def run(options: Namespace) -> None:
    source = Path(options.run).expanduser()
    model = load_model(source, client=options.client).to(choose_device(options.device, "--device"))
    takes = Scoring if isinstance(model, ClipClient) else model.predict
    given = options_for(model, takes, options, LAYOUT_OPTIONS | CLIP_OPTIONS | SCORING_OPTIONS)
    as_in_run = find_model(source) != source and options.client is None
    scores = model.evaluate(Path(options.path).expanduser(), source if as_in_run else None, **given)
    if options.json:
        for remark in _remarks(scores):
            say(remark)
        print(json.dumps(scores))
        return
    rows: dict[str, dict[str, float]] = {}
    for name, value in scores.items():
        if isinstance(value, int | float) and name not in ("unlabelled", "unreadable"):
            group, _, score = name.rpartition("/")
            rows.setdefault(group or "all", {})[score] = value
    for name, parts in scores.items():
        if name.startswith("by_") and not (name == "by_class" and "mAP" in scores):  # people are too many to list
            rows |= {f"{name.removeprefix('by_')} {key}": part for key, part in parts.items()}
    print(score_table(rows), *_remarks(scores), sep="\n")


def _remarks(scores: dict[str, Any]) -> list[str]:
    remarks = []
    if unknown := scores.get("unknown_labels"):
        names = listing((f"{name} ({count})" for name, count in unknown.items()), len(unknown))
        fate = "count as wrong; known/ has the scores without them" if "top1" in scores else "are scored like any other"
        remarks.append(f"The model does not know the labels {names}. These {sum(unknown.values())} {fate}.")
    for key, why in (("unlabelled", "have no label"), ("unreadable", "cannot be read")):
        if key in scores:
            remarks.append(f"Left out: {scores[key]} that {why}.")
    if cameras := scores.get("own_models"):
        remarks.append(f"Cameras {listing(cameras)} were scored with their clients' own models, as in the run.")
    if cameras := scores.get("calibrated"):
        remarks.append(f"Cameras {listing(cameras)} were calibrated on these clips, without labels; see uncalibrated.")
    return remarks
