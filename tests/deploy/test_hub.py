"""A standing federation in one process: its queue, its members, its models' lineage, and data that grows."""

import hashlib
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedcv import FedCVError
from fedcv.cli import main
from fedcv.deploy import keys
from fedcv.deploy.queue import HubFolder, Job
from fedcv.deploy.status import status_of
from fedcv.storage.model_file import load_model_file
from fedcv.storage.vault import Budget
from tests.deploy.standing import NETWORK, RIDGE, Standing, add_clips, model, summary


def files(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def again(federation, name, **changes):
    """Queue a run's config once more, without the parser."""
    old = federation.folder.job(name)
    return federation.folder.submit(replace(Job(old.config, old.for_sites, old.rounds), **changes))


@pytest.mark.slow
def test_after_forget_the_ridge_model_is_that_of_the_other_sites_alone(capsys):
    federation = Standing("a b c")
    old = federation.run(RIDGE)
    assert old["learnt_from"] == ["a", "b", "c"] and summary(old)["protection"] == ["secure_sum", "minimum_count"]
    assert federation.command("forget a") == 0  # the first, so that the others' places change
    new = federation.run()
    assert federation.link.sites == ["b", "c"] and federation.folder.current == "2" and new["learnt_from"] == ["b", "c"]

    Path("keys/server/sites/a.pub").unlink()
    never = Standing("b c", "other")
    never.folder.submit(replace(federation.folder.job("1"), state="queued", sites=None, forgotten=[], replaced_by=None))
    assert model(new) == model(never.run()) != model(old)

    capsys.readouterr()
    assert federation.command("status") == federation.command("status --json") == 0
    *text, data = capsys.readouterr().out.splitlines()
    assert f"{old['folder']} has learnt from a, which is forgotten. Run 2 replaces it." in text
    status = json.loads(data)
    assert [run["forgotten"] for run in status["runs"]] == [["a"], []]
    assert [(s["name"], s["samples"], s["budget_left"]) for s in status["sites"]] == [("b", 12, 1), ("c", 12, 1)]
    families = text_string_to_metric_families(federation.folder.metrics.read_text())
    metrics = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert metrics["fedcv_runs", "finished"] == 2 and metrics["fedcv_site_samples", "b"] == 12
    assert metrics["fedcv_run_score", "2", "seen/top1"] == new["scores"]["seen/top1"]
    assert federation.command("rollback 1") == 2 and "which is forgotten" in capsys.readouterr().err


@pytest.mark.slow
def test_a_site_joins_under_the_secure_sum_with_no_change_at_the_others_and_a_model_has_its_lineage():
    federation = Standing("a b c")
    first, before = federation.run(f"{NETWORK} --trainer.rounds 1"), files("keys/a", "keys/b", "keys/c")
    assert main(["keys", "keys", "--sites", "d"]) == 0
    federation.start("d")
    again(federation, "1", init_from=first["folder"])
    second = federation.run()
    assert files("keys/a", "keys/b", "keys/c") == before and "secure_sum" in summary(second)["protection"]
    lineage = [
        {"sites": {site: [1] for site in "abc"}, "began_from": None},
        {"sites": {site: [1] for site in "abcd"}, "began_from": hashlib.sha256(model(first)).hexdigest()},
    ]
    assert (
        summary(second)["lineage"]
        == load_model_file(Path("hub/current/model.safetensors"))[1]["notes"]["lineage"]
        == lineage
    )
    assert federation.command("rollback") == 0 and Path("hub/current").resolve() == Path(first["folder"])

    keys.make_keys(Path("forged"), ["127.0.0.1"], ["d"])  # as a hub might, to pose as a site
    for name in ("server/sites/d.pub", "d/d.key"):
        shutil.copy(Path("forged", name), Path("keys", name))
    federation.start("d")
    again(federation, "1")
    assert "not signed by a site that this one knows" in federation.run()["reason"]


@pytest.mark.slow
def test_a_run_waits_for_an_absent_site_and_names_one_that_it_went_on_without(monkeypatch):
    federation, awaited = Standing("a b c", quorum=0.5), []
    away, collect = federation.link.hosts.pop("c"), federation.link.collect

    def at_each_look(act):
        monkeypatch.setattr(federation.link, "collect", lambda: act(federation.status()["runs"][-1]) or collect())

    def cancel(run):
        if run["awaited"] == ["c"] and run["state"] == "running":
            federation.hub.report(up=False)
            assert status_of(federation.folder)["runs"][0]["awaited"] == []  # a hub that is down waits for no one
            awaited.append(federation.command("cancel 1"))

    monkeypatch.setattr("fedcv.deploy.hub._SECONDS_TO_DISMISS", 0)
    at_each_look(cancel)
    assert federation.run(NETWORK)["state"] == "cancelled" and awaited == [0]

    def leave_in_round_2(site, request, answer):
        if site == "c" and request["call"] == ["secure_sum/keys", 2]:
            del federation.link.hosts["c"]
            return False
        return None

    monkeypatch.setattr(federation.link, "collect", collect)
    federation.link.hosts["c"], federation.link._fault = away, leave_in_round_2
    again(federation, "1")
    found = summary(federation.run())
    assert found["lineage"][0]["sites"] == {"a": [1, 2], "b": [1, 2], "c": [1]}
    assert found["remarks"]["absent"] == "c missed round 2"


@pytest.mark.slow
def test_what_goes_wrong_at_a_site_ends_that_run_only_and_is_told_with_its_name():
    federation, manifest = Standing("a b"), Path("b/data/clips.csv")
    sound = manifest.read_text()
    manifest.write_text(sound.replace(",b,", ",a,"))
    assert "Sites a and b both have a camera a" in federation.run(f"{NETWORK} --trainer.rounds 1")["reason"]
    manifest.write_text(sound.replace(".npy", "-patient.npy"))
    again(federation, "1")
    assert federation.run()["reason"] == "Site b cannot go on with the run: see its own log."
    manifest.write_text(sound)
    Path("b/data/0-3.npy").write_bytes(b"damaged")
    again(federation, "1")
    assert summary(federation.run())["remarks"]["data"] == "at b, 1 of the clips could not be read, and were left out"


@pytest.mark.slow
def test_new_clips_alone_are_encoded_and_have_their_own_budget(monkeypatch):
    from fedcv.video.encoders import latents

    federation, read, original = Standing("a b c"), [], latents.read_features
    private = f"{RIDGE} --trainer.callbacks.private_steps 1 --config method/dp_sample"
    assert summary(federation.run(private))["privacy"]["epsilon"] == 8
    assert [site["budget_left"] for site in federation.status()["sites"]] == [pytest.approx(6 / 18, abs=1e-4)] * 3
    federation.start("a")  # neither a restart nor a refused run changes what is left
    again(federation, "1")
    assert "each record at a, b, c has spent its privacy budget" in federation.run()["reason"]
    federation.start("b")
    again(federation, "1", for_sites={})
    assert "refuses" in federation.run()["reason"]
    assert [site["budget_left"] for site in federation.status()["sites"]] == [pytest.approx(6 / 18, abs=1e-4)] * 3

    monkeypatch.setattr(latents, "read_features", lambda clip, *how: read.append(clip.subject) or original(clip, *how))
    for site in "ab":
        add_clips(site, [9, 10, 11])
    again(federation, "1")
    run = federation.run()
    assert sorted(read) == sorted(["s9", "s10", "s11"] * 4) and run["learnt_from"] == ["a", "b"]
    assert [site["samples"] for site in federation.status()["sites"]] == [6, 6, 0]
    assert "at c, 12 of 12 have no privacy budget left" in summary(run)["remarks"]["spent records"]

    shutil.copytree("a/data", "copy"), shutil.rmtree("a/data"), Path("copy").rename("a/data")  # new files, same clips
    federation.start("b", Budget(16, 1e-4))
    again(federation, "1")
    assert "each record at a, c has spent" in federation.run()["reason"]


@pytest.mark.slow
def test_new_rows_have_their_own_budget_wherever_they_stand():
    def write(site, numbers):
        Path(site, "data").mkdir(parents=True, exist_ok=True)
        for view in "xy":
            values = {n: np.eye(2)[n % 2] + np.random.default_rng([n, ord(view), ord(site)]).random(2) for n in numbers}
            rows = [f"{site}{n},{p:.3f},{q:.3f}" for n, (p, q) in values.items()]
            Path(site, f"data/{view}.csv").write_text("\n".join([f"id,{view}1,{view}2", *rows]))

    for site in "abc":
        write(site, range(20))
    federation = Standing("a b c")
    options = "--config multiview --model.num_clusters 2 --model.random_features 0 --trainer.rounds 1"
    assert federation.run(f"{options} --config method/dp_sample")["state"] == "finished"
    again(federation, "1")
    assert "each record at a, b, c has spent" in federation.run()["reason"]
    for site in "ab":
        write(site, range(32)[::-1])
    again(federation, "1")
    assert "at each of a, b, 20 of 32 have no" in summary(federation.run())["remarks"]["spent records"]
    assert [site["samples"] for site in federation.status()["sites"]] == [12, 12, 0]


def queued(folder, state="queued", **fields):
    members = fields.pop("members", ["a", "b", "c"] * (state != "queued"))
    learnt = fields.pop("learnt_from", members * (state == "finished"))
    return folder.submit(Job({}, {}, 1, state=state, members=members, learnt_from=learnt, **fields))


def test_forget_follows_a_sites_part_through_every_model_that_grew_from_it():
    folder = HubFolder(Path("hub")).create()
    start = {name: str(folder.run_dir(name)) for name in ("1", "3", "8")}
    queued(folder, "finished")
    queued(
        folder, "finished", members=["b", "c"], learnt_from=["a", "b", "c"], init_from=start["1"] + "/model.safetensors"
    )
    queued(folder, "finished", members=["b", "c"])
    queued(folder, "finished", members=["b", "c"], learnt_from=["a", "b", "c"], init_from="/elsewhere", inherited=["a"])
    (folder.run_dir(queued(folder, "failed").name) / "checkpoints/round-1").mkdir(parents=True)
    queued(folder, "running", init_from=start["3"])
    queued(folder, sites=["a", "b", "c"])
    assert (
        [job.name for job in folder.forget("a")]
        == [job.name for job in folder.forget("a")]
        == ["1", "2", "4", "5", "6"]
    )
    jobs = folder.jobs()
    assert [job.replaced_by for job in jobs[:7]] == ["8", "9", None, "10", None, "11", None]
    assert [(job.replaces, job.init_from) for job in jobs[7:]] == [
        ("1", None),
        ("2", start["8"]),
        ("4", None),
        (None, start["3"]),
    ]
    assert jobs[5].state == "cancelled" and all(job.sites == ["b", "c"] for job in jobs[6:])
    for fields in ({"init_from": start["1"]}, {"init_from": "/elsewhere", "inherited": ["a"]}, {"sites": ["a"]}):
        with pytest.raises(FedCVError, match=r"which is forgotten|has removed a"):
            queued(folder, **fields)


def test_status_says_when_a_replacement_has_failed_and_forget_then_queues_it_again(capsys):
    folder = HubFolder(Path("hub")).create()
    folder.make_current(queued(folder, "finished").name)
    queued(folder, "finished", init_from=str(folder.run_dir("1")))
    folder.forget("a")
    for name in "34":
        with folder.editing(name) as job:
            job.state, job.members = "failed", ["b", "c"]
    assert main(["status", "hub"]) == 0
    text = capsys.readouterr().out
    assert "Run 3 has not replaced it" in text and "run 1. It has learnt from a forgotten site." in text

    assert main(["forget", "hub", "b"]) == main(["forget", "hub", "a"]) == 0
    assert "runs/1 has learnt from a, b, which is forgotten. Run 5 replaces it." in capsys.readouterr().out
    assert [(job.replaces, job.init_from, job.sites) for job in folder.jobs()[4:]] == [
        ("1", None, ["c"]),
        ("2", str(folder.run_dir("5")), ["c"]),
    ]


def test_a_rollback_passes_over_a_model_that_has_been_deleted():
    folder = HubFolder(Path("hub")).create()
    for _ in range(3):
        folder.make_current(queued(folder, "finished").name)
    folder.run_dir("1").mkdir(parents=True), (folder.run_dir("1") / "model.safetensors").touch()
    with pytest.raises(FedCVError, match="The model of run 2 is no longer in"):
        folder.roll_back("2")
    assert folder.roll_back(None) == folder.current == "1"


def test_a_submitters_umask_does_not_hide_a_run_or_a_revocation_from_the_hub():
    before = os.umask(0o007)
    try:
        folder = HubFolder(Path("hub")).create()
        os.umask(0o077)
        queued(folder, "finished"), folder.revoke("a")
    finally:
        os.umask(before)
    assert [Path("hub", name).stat().st_mode & 0o777 for name in ("queue/1.json", "removed/a.json")] == [0o640] * 2


@pytest.mark.slow
def test_a_site_that_has_served_reidentification_does_not_send_its_peoples_names_to_another_run():
    def start(options=""):
        for site in "ab":
            federation.start(site, options=options)

    for site in "ab":
        add_clips(site, range(5))
        manifest = Path(site, "data/clips.csv")
        manifest.write_text(re.sub(r",(\d),s", r",person\1,s", manifest.read_text()))
    federation, small = Standing("a b"), "--data.test_fraction 0 --data.test_subjects [] --trainer.rounds 1"
    people = "--model ReIDClient --data ReIDDataModule --data.feature_frames 2 --model.width 4 --model.depth 1"
    assert federation.run(f"{people} {small}")["state"] == "finished"
    start()
    assert "its labels are people" in federation.run(f"{NETWORK} {small}")["reason"]
    assert "person" not in Path("hub-a/audit.jsonl").read_text()
    start("--data ClipDataModule")
    again(federation, "2")
    assert federation.run()["state"] == "finished" and "person0" in Path("hub-a/audit.jsonl").read_text()


def test_a_run_waits_for_the_model_that_it_starts_from():
    folder = HubFolder(Path("hub")).create()
    queued(folder, init_from=str(folder.run_dir("base")))
    queued(folder, name="base")
    assert folder.next_job().name == "base"
    folder.cancel("base")
    assert folder.next_job().name == "1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("status elsewhere", "is not a hub's folder"),
        ("cancel hub 1", "Run 1 is finished"),
        ("cancel hub 11", "has no run 11"),
        ("forget hub aa", "has no site aa. Did you mean a?"),
        ("revoke hub ../a", "has no site ../a"),
        ("rollback hub", "has no model yet"),
        ("hub . --insecure --sites a --address 127.0.0.1:0", "would replace your"),
        ("join --stay --data.pth x", "There is no option data.pth. Did you mean --data.path?"),
        ("join --stay --data.path x", "there is no x"),
        ("join --stay --config lax.yaml", "A config cannot set allow_classes"),
        ("join --stay --delta 0.1", "--delta needs --epsilon"),
        *(
            pytest.param(f"submit hub --config demo {options}", message, marks=pytest.mark.slow)
            for options, message in [
                ("--config method/centralized", "needs all data in one place"),
                ("--trainer.init_from hub/current", "trainer.init_from"),
                ("--name ../up", "--name takes"),
            ]
        ),
    ],
)
def test_mistakes_in_the_commands(line, message, capsys):
    queued(folder := HubFolder(Path("hub")).create(), "finished")
    Path("status.json").touch(), Path("lax.yaml").write_text("allow_classes: os.system")
    assert main(line.split()) == 2 and message in capsys.readouterr().err and len(folder.jobs()) == 1
