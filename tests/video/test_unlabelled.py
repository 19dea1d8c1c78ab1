"""Flow, augmentation, and clips without labels."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fedcv
from callbacks import CVAlign, LabelsFirst, Quantize
from fedcv import FedCVError, losses
from fedcv.testing import check_callback
from fedcv.video import ActionClient, FlowEncoder, MotionEncoder, ReIDDataModule
from fedcv.video.models.augment import crop_in_time, mirror_half
from tests.helpers import assert_same_weights, fit
from tests.video.test_action import data, small


def moving(down, across):
    """Smooth waves that move by so many pixels a frame."""
    time, y, x = torch.meshgrid(*(torch.arange(float(size)) for size in (3, 32, 32)), indexing="ij")
    picture = 128 + 60 * ((x - across * time) * 0.5).sin() + 60 * ((y - down * time) * 0.5).sin()
    return picture.round().byte()[None, ..., None].expand(-1, -1, -1, -1, 3)


@pytest.mark.parametrize(("down", "across", "kind"), [(0, 1, 1), (0, -1, 2), (1, 0, 3), (-1, 0, 4)])
def test_flow_finds_a_known_motion(down, across, kind):
    middle = FlowEncoder(1, 2, (3, 3), (32, 32)).encode(moving(down, across)).view(5, 9)[:, 4].square()
    expected = 0.5 * F.one_hot(torch.tensor(kind), 5)  # it is measured at half the size
    torch.testing.assert_close(middle[1:], expected[1:], rtol=0, atol=0.06)


@pytest.mark.parametrize("cls", [MotionEncoder, FlowEncoder])
def test_the_mirror_order_gives_the_mirrored_clips_latents(cls):
    clips = torch.randint(256, (2, 5, 8, 12, 3), generator=torch.Generator().manual_seed(0)).byte()
    encoder = cls(2, 2, (2, 3), (8, 12))
    mirrored = encoder.encode(clips)[..., encoder.mirror_order()]
    torch.testing.assert_close(mirrored.square(), encoder.encode(clips.flip(3)).square())


def test_crops_are_even_stretches_inside_the_clip_and_half_are_mirrored():
    torch.manual_seed(0)
    times = crop_in_time(torch.arange(8.0).view(1, 8, 1).expand(500, 8, 1), 0.6)[..., 0]
    steps = times.diff(dim=1)
    torch.testing.assert_close(steps, steps[:, :1].expand_as(steps))
    assert 0.6 <= steps.min() < 0.61 and 0.99 < steps.max() <= 1 and times.min() >= 0 and times.max() <= 7
    firsts = mirror_half(torch.tensor([0.0, 1.0]).expand(500, 1, 2), torch.tensor([1, 0]))[:, 0, 0]
    assert firsts.mean().item() == pytest.approx(0.5, abs=0.06)


def test_the_two_terms_by_hand():
    model = ActionClient(width=2, heads=1, depth=1, temperature=0.5, confidence=0.8)
    model.build({"classes": ["a", "b"], "latent_shape": [2, 2]})
    model.take_prototypes(torch.eye(2))
    # The first clip is sure of class a. The second lies between the prototypes, and the third has a label.
    crops = torch.tensor([[1.0, 0], [1, 1], [0, 1]])
    terms = model._unlabelled_terms(crops, crops, torch.tensor([True, True, False]))
    assert terms["leader"].item() == pytest.approx(np.log(1 + np.exp(-2)) / 3)
    near, far = np.exp(2 * 0.5**0.5 - 2), np.exp(-2)
    assert terms["contrastive"].item() == pytest.approx((np.log(1 + near + far) + np.log(1 + 2 * near)) / 3)
    assert losses.contrastive(crops, crops, 0.5, weights=torch.ones(3)) == losses.contrastive(crops, crops, 0.5)


def empty_labels(manifest, chosen):
    header, *rows = (line.split(",") for line in manifest.read_text().splitlines())
    rows = [[path, camera, "" if chosen(camera, subject) else label, subject] for path, camera, label, subject in rows]
    manifest.write_text("\n".join(map(",".join, [header, *rows])))


def train(manifest, callbacks=(), **options):
    torch.manual_seed(0)
    return fit(small(), data(manifest, **options), rounds=8, local_epochs=2, callbacks=list(callbacks))


@pytest.mark.slow
@pytest.mark.parametrize("callbacks", [[], [CVAlign()]])
def test_an_empty_label_is_all_that_a_camera_needs_and_hidden_labels_are_not_seen(manifest, callbacks):
    hidden = train(manifest, callbacks, unlabelled_cameras=2)
    empty_labels(manifest, lambda camera, subject: camera == "2")
    run = train(manifest, callbacks)
    assert_same_weights(run.model, hidden.model)
    assert run.summary["metrics"]["unseen/top1"] == 1 and "camera/2/top1" not in run.summary["metrics"]
    labelled, unlabelled = (sent.reply for sent in run.trained(8))
    for reply, has in ((labelled, False), (unlabelled, True)):
        terms = ("cross_entropy", "contrastive", "leader")
        assert [bool(reply["scores"][f'["loss/{term}"]'][0]) for term in terms] == [not has, has, has]
    asked = [
        sent.reply["class_statistics"] for sent in run.sent if (sent.exchange, sent.round) == ("class_statistics", 8)
    ]
    assert [bool(reply["counts"].any()) for reply in asked] == [True, False] * len(callbacks)


def test_unlabelled_clips_of_test_subjects_never_train_and_can_all_be_left_out(manifest):
    empty_labels(manifest, lambda camera, subject: camera == "2" or (camera, subject) == ("1", "p1"))
    for skip, expected in ((False, [18, 18, 0]), (True, [12, 0])):
        (clips := data(manifest, skip_unlabelled=skip)).setup("fit")
        assert [site.samples for site in clips.sites()] == expected
        assert "p4" not in {clip.subject for clip in clips.split.train} and len(clips.split.test) == 12


@pytest.mark.slow
def test_labelled_and_unlabelled_clients_are_stacked_together(manifest):
    models = []
    for size in (1, 4):
        torch.manual_seed(0)
        models.append(small(optimizer="sgd"))
        trainer = fedcv.Trainer(rounds=2, wire="fp32", accelerator="cpu", stack_clients=size, callbacks=[CVAlign()])
        assert not trainer.fit(models[-1], data(manifest, unlabelled_cameras=2, num_clients=4))["unstacked"]
    assert_same_weights(*models, 1e-5)


@pytest.mark.slow
def test_labels_first_delays_a_client_without_labels_and_weighs_each_by_its_labels(manifest):
    empty_labels(manifest, lambda camera, subject: camera == "2" or (camera, subject) == ("1", "p1"))

    def change_by_one(sent):
        sent.reply["update"]["head.bias"].fill_(sent.site)

    run = fit(small(), data(manifest), rounds=4, callbacks=[LabelsFirst(start=0.5, weight=0.25)], tamper=change_by_one)
    assert [(sent.round, sent.site) for sent in run.trained()] == [(1, 0), (2, 0), (3, 0), (3, 1), (4, 0), (4, 1)]
    start = run.trained()[0].message["weights"]["head.bias"].float()
    # Client 0 has 12 clips with a label and 6 without, and client 1 has 18 without.
    assert (run.model.head.bias - start).tolist() == pytest.approx([2 * 4.5 / (12 + 1.5 + 4.5)] * 3, abs=1e-2)
    check_callback(LabelsFirst(), Quantize(), model=small(), datamodule=data(manifest), rounds=3, evaluate_every=3)


def test_what_needs_labels_or_a_mirror_says_so(manifest):
    with pytest.raises(FedCVError, match="No training clip has a label"):
        data(manifest, unlabelled_cameras=[1, 2]).setup("fit")
    with pytest.raises(FedCVError, match=r"model\.mirror needs an encoder"):
        fit(small(mirror=True), data(manifest))
    empty_labels(manifest, lambda camera, subject: camera == "3")
    with pytest.raises(FedCVError, match="camera 3 has no labelled test"):
        data(manifest).setup("fit")
    with pytest.raises(FedCVError, match="label is empty on line 50"):
        ReIDDataModule(path=manifest).setup("fit")
