import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedcv
from benchmarks.recordings import noisy, write
from fedcv.cli import main
from fedcv.video.io.decode import each_frame
from fedcv.video.io.layouts import read_clips
from fedcv.video.io.manifest import Clip
from fedcv.video.serving.sightings import find_sightings
from fedcv.video.serving.timeline.stream import Labeller, _Lane
from fedcv.video.tracking.blobs import Blobs, _gathered
from fedcv.video.tracking.pretrained import _FROM_TIMM, PretrainedDetector
from fedcv.video.tracking.tracks import steady_view
from tests.service.footage import RATE, picture
from tests.service.test_timeline import assert_same_events, timeline

pytestmark = pytest.mark.slow

SHADES = (230, 20)


def places(second):
    """The left edges of two walkers, who pass one another, and each a post."""
    return 4 + 26 * second, 144 - 26 * second


def walk(path, **options):
    def at(second):
        frame = np.full((96, 160), 120, np.uint8)
        for left, top, shade in zip(places(second), (30, 34), SHADES, strict=True):
            frame[top : top + 32, round(left) : round(left) + 12] = shade
            frame[top + 20 : top + 32, round(left) : round(left) + 12] = 250 - shade
        frame[:, 40:44] = 170
        return frame

    write(Path(path), noisy(map(at, np.arange(5 * RATE) / RATE), 2, np.random.default_rng(0)), RATE, **options)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_people_keep_their_numbers_past_one_another_and_a_post_in_every_output():
    walk("day.mp4")
    outputs = "-o tracks.csv --mot mot.txt --video drawn.mp4 --clips clips --camera door"
    assert main(f"track day.mp4 --detector motion {outputs}".split()) == 0
    assert Path("tracks.csv").read_text().startswith("track,frame,time,x,y,width,height,confidence\n")
    table = np.loadtxt("tracks.csv", delimiter=",", skiprows=1)
    assert set(table[:, 0]) == {1, 2} and table[:, 2] == pytest.approx(table[:, 1] / RATE, abs=1e-3)
    for track in (table[table[:, 0] == number] for number in (1, 2)):
        assert len(track) > 4.5 * RATE and (np.diff(track[:, 1]) == 1).all()
        true = places(track[:, 2])[int(track[0, 3] > 80)]
        assert np.abs(track[:, 3] + track[:, 5] / 2 - true - 6).max() < 6 and np.median(track[:, 6]) == pytest.approx(
            32, abs=4
        )
    mot = np.loadtxt("mot.txt", delimiter=",")
    assert (
        mot[:, :7] == pytest.approx(table[:, [1, 0, 3, 4, 5, 6, 7]] + [1, 0, 1, 1, 0, 0, 0])
        and (mot[:, 7:] == -1).all()
    )
    drawn = [frame(None, None) for _, frame in each_frame(Clip(Path("drawn.mp4"), "", ""), None)]
    assert len(drawn) == 5 * RATE and np.ptp(drawn[20], axis=2).max() > 60  # the recording is grey
    clips = read_clips(Path("clips/clips.csv"))[1]
    assert [(clip.camera, clip.label) for clip in clips] == [("door", "")] * 2
    chests = [list(each_frame(clip, None))[5][1](None, None)[90, :, 0].astype(int) for clip in clips]
    assert sorted(row[np.abs(row - 120).argmax()] for row in chests) == pytest.approx(sorted(SHADES), abs=25)


def test_mistakes_cost_nothing_and_a_cut_file_keeps_its_tracks(capsys, monkeypatch):
    walk("day.avi", codec="mpeg4")
    content = Path("day.avi").read_bytes()
    Path("cut.avi").write_bytes(content[: len(content) // 2])
    Path("empty.mp4").touch()
    Path("labelled").mkdir()
    Path("labelled/clips.csv").write_text("kept")
    for words, cause in {
        "day.avi -o day.avi --overwrite": "inputs",
        "day.avi -o a.txt --mot a.txt": "a name of its own",
        "day.avi --video a.gif": ".mp4",
        "day.avi --clips labelled --overwrite": "may hold labels",
        "day.avi --rate 0": "rate",
        "empty.mp4 -o out.csv": "cannot be decoded",
        "cut.avi -o out.csv": "cut short",
    }.items():
        assert main(["track", *words.split(), "--detector=motion"]) == 2 and cause in capsys.readouterr().err
    assert {row["track"] for row in rows_of("out.csv")} == {"1", "2"} and Path("day.avi").read_bytes() == content
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert main(["track", "day.avi"]) == 2 and "fedcv[tracking]" in capsys.readouterr().err


def test_a_detector_of_transformers_gives_its_own_processors_boxes():
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_indices=[2])
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 1)
    sizes |= dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 8)
    config = transformers.DetrConfig(backbone_config=backbone, id2label={0: "cat", 1: "person"}, num_queries=3, **sizes)
    model, processor = transformers.DetrForObjectDetection(config).eval(), transformers.DetrImageProcessorPil()
    model.class_labels_classifier.bias.data[1] = 3
    model.save_pretrained("model")
    processor.save_pretrained("model")
    detector, frame = (
        PretrainedDetector("model", "cpu"),
        np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype="u1"),
    )
    output = model(**processor(frame, do_resize=False, return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(output, 0, [(32, 48)])
    best = wanted["scores"].argmax()
    found = detector.detect(frame, 0, [])  # an untrained model gives one box three times
    assert found.tolist() == [pytest.approx([*wanted["boxes"][best].tolist(), wanted["scores"][best].item()], abs=1e-2)]
    assert [detector.frame_size(*size) for size in ((576, 768), (1080, 1920))] == [(576, 768), (750, 1333)]


def test_timms_names_lead_to_those_of_transformers():
    import re

    name = "model.layer3.5.bn2.weight model.conv1.weight model.layer1.0.downsample.0.weight"
    for old, new in _FROM_TIMM.items():
        name = re.sub(old, new, name)
    assert name.split() == [
        "model.encoder.stages.2.layers.5.layer.1.normalization.weight",
        "model.embedder.embedder.convolution.weight",
        "model.encoder.stages.0.layers.0.shortcut.convolution.weight",
    ]


def test_limbs_are_gathered_but_people_near_one_another_are_not():
    limbs, people = [[40, 40, 47, 52, 0.9], [55, 40, 62, 52, 0.9]], [[x, 200, x + 25, 270, 0.9] for x in (0, 60, 120)]
    assert np.array(_gathered(list(np.array(limbs)), 96)).tolist() == [[40, 40, 62, 52, 0.9]]
    assert np.array(_gathered(list(np.array(people)), 480)).tolist() == people


@pytest.mark.parametrize(("ground", "boxes"), [((150, 150, 150), [[40, 30, 52, 62]]), ((120, 170, 110), [])])
def test_what_is_a_little_darker_is_a_shadow_only_in_colour(ground, boxes):
    frame, detector = np.full((96, 160, 3), ground, np.uint8), Blobs()
    detector.start([frame])
    frame[30:62, 40:52] = 0.7 * np.array(ground)
    assert detector.detect(frame, 0, [])[:, :4].tolist() == [pytest.approx(box, abs=1) for box in boxes]


def test_motion_belongs_to_a_person_and_not_to_a_limb_or_a_lost_track_at_that_place(trained):
    scanner = Labeller(fedcv.load_model(trained / "ridge"), by_track=True, detector="motion").scanner()
    tracks = {"limb": (5, [12, 20, 20, 28]), "lost": (3, [5, 5, 35, 75]), "person": (5, [10, 10, 35, 70])}
    tracks |= {"neighbour": (5, [30, 10, 50, 70]), "resting": (1, [80, 10, 100, 70])}
    scanner._lanes = {name: _Lane(None, [time], [np.array(box)]) for name, (time, box) in tracks.items()}
    assert set(scanner._regions(4.7, 5)) == {"person", "neighbour", "resting"}


def test_a_view_stays_while_the_person_fits_it():
    view = steady_view(None, box := np.array([40.0, 20, 60, 70]), 0.75)
    assert view.tolist() == [27.5, 15, 72.5, 75] and (steady_view(view, box + 3, 0.75) == view).all()
    assert steady_view(view, box + np.array([20, 0, 20, 0]), 0.75).tolist() == [35, 15, 80, 75]


def test_two_people_who_do_different_things_give_two_events(trained):
    acts = [("down", 1.0, 40), ("shake", 1.4, 120)]

    def at(second):
        shown = [picture(label, np.clip((second - t) / 1.6, 0, 1), (96, 160), (48, x)) for label, t, x in acts]
        return np.maximum(*shown)

    write(Path("day.mp4"), noisy(map(at, np.arange(5 * RATE) / RATE), 3, np.random.default_rng(0)), RATE)
    assert timeline(trained / "ridge", "day.mp4", "--by_track", "--detector=motion", "--picture=out.svg") == 0
    rows = rows_of("out.csv")
    found = [(float(row["start"]), float(row["end"]), row["label"]) for row in rows]
    assert_same_events(found, [(t, t + 1.6, label) for label, t, _ in acts], within=0.5)
    assert [float(row["x"]) + float(row["width"]) / 2 for row in rows] == pytest.approx([40, 120], abs=6)
    assert len({row["track"] for row in rows}) == 2


class Stripes(fedcv.video.Encoder):
    frames, size = 1, (16, 8)

    def encode(self, clips):
        return clips[:, :, :, 3:5].float().mean((3, 4))[..., 1::4] / 255 - 0.5


def test_a_person_in_a_picture_is_found_with_camera_time_and_box():
    walk("door.mp4")
    write(Path("hall.mp4"), [np.full((96, 160), 120, np.uint8)] * 10, RATE)
    Path("week.csv").write_text("path,camera\nhall.mp4,1\ndoor.mp4,2\n")
    Image.fromarray(np.repeat(np.array([20] * 20 + [230] * 12, np.uint8)[:, None], 12, 1)).save("person.png")
    settings = json.loads(json.dumps(fedcv.video.encoders.base.encoder_settings(Stripes())))
    model = fedcv.video.ReIDClient(backbone="fixed")
    model.build_once({"classes": ["a", "b"], "latent_shape": [1, 4], "encoder": settings, "protocol": "plain"})
    model.encoder, model.head.weight.data = Stripes(), torch.eye(4)
    found = find_sightings(model, "person.png", "week.csv", detector="motion")
    assert found["rank"] == [1, 2] and found["match_camera"] == ["2", "2"]
    assert found["similarity"][0] > 0.9 and found["similarity"][1] < 0
    assert found["match_x"][0] == pytest.approx(places(found["match_time"][0])[1], abs=4)
