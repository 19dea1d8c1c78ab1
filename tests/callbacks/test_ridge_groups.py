"""Weighing groups of features by held-out cameras, and answering unknown."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import linear_model

import fedcv
from callbacks import Ridge
from callbacks.ridge.groups import _candidates
from callbacks.ridge.queries import PENALTIES
from fedcv import SitePolicy
from fedcv.video import ClipDataModule, FlowEncoder, FlowSummaryEncoder
from fedcv.video.encoders.focus import busiest_square
from fedcv.video.models.unknown import familiarity, threshold_from
from tests.callbacks.test_ridge import arrays, data, error_against_scikit_learn, model, solve, write


class Grouped(ClipDataModule):
    def describe(self):
        cameras = [camera for camera, shares in self._clients.items() for _ in shares]
        return super().describe() | {"groups": [6, 6], "client_cameras": cameras}


def write_with_a_shortcut():
    """The first group tells the labels apart at each camera, but in another way at each."""
    scenes = 3 * np.random.default_rng(1).normal(size=(3, 4, 4, 6))
    write(lambda clip, camera, label: np.hstack([scenes[camera, label] + 0.1 * clip[::-1] ** 2, clip]), noise=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(("clients", "policy"), [(3, None), (6, None), (3, SitePolicy(allow=["single_replies"]))])
def test_a_group_that_only_tells_scenes_apart_counts_for_little(clients, policy):
    write_with_a_shortcut()
    options = {"wire": "fp32", "rounds": 1} | ({"site_policy": policy} if policy else {})
    run = solve(Ridge("direct"), clips=data(Grouped, num_clients=clients), **options)
    assert run.model.kernel.factors.tolist() == pytest.approx([0.1, 1])
    if policy:
        return
    assert error_against_scikit_learn(run) < 1e-4
    latents, labels = arrays(run.clips, "train")
    run.model.kernel.factors.fill_(1)
    features, aims = run.model.kernel(latents).double().numpy(), np.eye(4)[labels]
    cameras = np.array([clip.camera for clip in run.clips.split.train])
    scaled = features * np.repeat(_candidates(run.model)[1].sqrt().numpy(), run.model.kernel.widths)
    wanted = 0
    for held in (cameras == camera for camera in "012"):
        others = linear_model.Ridge(PENALTIES[1]).fit(scaled[~held], aims[~held])
        wanted += np.square(others.predict(scaled[held]) - aims[held]).sum(1).clip(max=4).sum()
    replies = [sent.reply["held_out_errors"]["errors"] for sent in run.sent if sent.exchange == "held_out_errors"]
    assert sum(replies)[1, 1].item() == pytest.approx(wanted, rel=1e-3)


def test_the_summary_ignores_place_and_side_but_not_disorder():
    def clip(top, steps):
        frames = torch.full((33, 64, 48, 3), 90, dtype=torch.uint8)
        for frame, left in zip(frames, steps, strict=True):
            frame[top : top + 10, left : left + 8] = 200
        return frames

    steady, shaking = [8 + n * 3 // 4 for n in range(33)], [20 + n % 2 for n in range(33)]
    clips = torch.stack([clip(10, steady), clip(40, steady), clip(10, steady).flip(2), clip(10, shaking)])
    latents, (first, _) = (encoder := FlowSummaryEncoder()).encode(clips), encoder.groups()
    assert torch.equal(latents[..., :first], FlowEncoder().encode(clips))
    torch.testing.assert_close(latents[1, :, first:], latents[0, :, first:], atol=1e-4, rtol=0)
    torch.testing.assert_close(latents[2], latents[0][:, encoder.mirror_order()], atol=1e-3, rtol=0)
    assert (latents[3] - latents[0])[:, first:].abs().max() > 0.3


def test_the_zoom_goes_to_the_motion_or_else_to_the_middle():
    clip = torch.full((4, 80, 160, 3), 90, dtype=torch.uint8)
    assert busiest_square(clip) == (0, 40, 80)
    clip[::2, 32:48, 112:128] = 200
    assert busiest_square(clip) == (16, 96, 48)


def test_familiarity_and_its_threshold_by_hand():
    features, outputs = torch.tensor([[3.0, 4]]), torch.tensor([[0.8, 0.4, -0.2]])
    means = torch.tensor([[0.0, 2, 7], [-5, 0, 7], [0, 0, 0]])  # the last column is another group's
    assert familiarity(features, outputs, means).tolist() == [pytest.approx([0.8 + 0.2, -0.6 + 0.1, -0.05])]
    assert threshold_from(0.6, 0.2, 0.5) == pytest.approx((0.26, 0.068))
    assert threshold_from(1, 0.01, 0) == pytest.approx((0.48, 0.104))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"site_policy": SitePolicy(allow=["single_replies"])}])
def test_a_class_that_was_left_out_is_unknown(options):
    write(classes=6, noise=0.4)
    lines = Path("clips/clips.csv").read_text().splitlines()
    Path("clips/clips.csv").write_text("\n".join(line for line in lines if line.split(",")[2] != "5"))
    fedcv.save_model(solve(Ridge(unknown=True), module=model(random_features=256), rounds=1, **options).model, "model")
    Path("new.csv").write_text(
        "\n".join([lines[0], *(f"clips/{line}" for line in lines if line.endswith((",10", ",11")))])
    )
    stored = fedcv.load_model("model")
    answers, scores = stored.predict("new.csv"), stored.evaluate("new.csv")
    assert answers["label"] == [path[-5].replace("5", "unknown") for path in answers["path"]]
    assert scores["by_class"]["5"]["called_unknown"] == 1 and scores["known/called_unknown"] == 0
    assert "unknown" not in stored.predict("new.csv", unknown=False)["label"]


@pytest.mark.parametrize(("subjects", "said"), [("1-11", True), ("8-11", False)])
def test_a_run_says_if_it_had_too_few_clips_to_set_a_threshold_for_unknown(subjects, said):
    write(classes=2 if said else 4)
    run = solve(Ridge(unknown=True), clips=data(test_subjects=subjects), rounds=1)
    assert ("never unknown" in run.summary["remarks"]) == said
