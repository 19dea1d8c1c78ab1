"""A tiny ResNet with random weights, on synthetic pictures. Nothing is downloaded."""

import errno
import json
import re
import shutil
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fedcv
from callbacks import SLA, Calibrate, CVAlign, Discriminant, FewerSteps, LabelsFirst, LinkIdentities, VSNorm
from fedcv import FedCVError, Phase
from fedcv.cli import main
from fedcv.data.policy import SitePolicy
from fedcv.serving.export import export_model
from fedcv.testing import check_callback
from fedcv.video import ActionClient, ClipDataModule, ImageEncoder, Pixels, ReIDClient, ReIDDataModule
from fedcv.video.batch_statistics import measure_statistics
from fedcv.video.matching import local_name, match_people
from fedcv.video.models.augment import erase, mirror_and_shift, relight
from fedcv.video.models.backbone import ImageBackbone, read_pretrained
from fedcv.video.models.memory import classify, remember
from tests.deploy.test_protocol import deploy
from tests.helpers import assert_same_weights, fit
from tests.test_docs import blocks
from tests.video import trees

NAMES = ("ada", "ben", "cai", "dee", "eli", "fay", "gus", "hal")
SIZE = (32, 16)


@pytest.fixture
def people():
    """Eight people on three cameras, each with its own tint; and the backbone, in the folder net."""
    trees.image_model("resnet", "net")
    tints, rows = np.array([[1, 1, 1], [1, 0.8, 0.6], [0.3, 0.5, 0.4]]), ["path,camera,label"]
    rng = np.random.default_rng(0)
    looks = rng.integers(30, 226, (8, 2, 1, 3)).repeat(16, 1).repeat(16, 2)
    for who, camera, take in np.ndindex(8, 3, 3):
        picture = (looks[who] + rng.integers(-25, 26, looks[who].shape)) * tints[camera]
        Image.fromarray(picture.astype(np.uint8)).save(path := f"{who}{camera}{take}.png")
        rows.append(f"{path},{camera + 1},{NAMES[who]}")
    Path("people.csv").write_text("\n".join(rows))


def data(**options):
    defaults = {"unseen_cameras": 3, "test_subjects": list(NAMES[5:]), "calibration": "test", "batch_size": 8}
    return ReIDDataModule("people.csv", encoder=Pixels(1, SIZE), instances=2, **defaults | options)


def model(kind=ReIDClient, **options):
    torch.manual_seed(0)
    return kind(**{"backbone": "net", "lr": 0.01} | options)


def test_a_clips_frames_are_mirrored_and_shifted_alike():
    torch.manual_seed(0)
    frame = torch.arange(72, dtype=torch.uint8).view(6, 4, 3)
    padded = np.pad(frame, ((2, 2), (1, 1), (0, 0)), mode="edge")
    crops = [padded[top : top + 6, left : left + 4] for top, left in np.ndindex(5, 3)]
    moved = mirror_and_shift(frame.expand(400, 2, -1, -1, -1), True, 0.3).numpy()
    assert {clip[0].tobytes() for clip in moved} == {one.tobytes() for c in crops for one in (c, c[:, ::-1])}
    assert (moved[:, 0] == moved[:, 1]).all()
    assert mirror_and_shift(frame[None, None], False, 0).equal(frame[None, None])


def test_a_share_of_the_clips_loses_one_rectangle():
    torch.manual_seed(0)
    gone = erase(torch.ones(400, 2, 32, 24, 3), 0.25) == 0
    assert gone.equal(gone.any(2, keepdim=True) & gone.any(3, keepdim=True)) and gone[:, 0].equal(gone[:, 1])
    areas = gone.float().mean((1, 2, 3, 4))
    assert 80 < (areas > 0).sum() < 120 and areas.max() < 0.45 and 0.18 < areas[areas > 0].mean() < 0.24


def test_a_clips_frames_are_relit_alike_and_within_bounds():
    torch.manual_seed(0)
    gains = relight(torch.full((400, 2, 2, 2, 3), 100, dtype=torch.uint8), 0.2) / 100
    assert gains.equal(gains[:, :1, :1, :1].expand_as(gains)) and 0.2 < (gains - 1).abs().max() <= 0.25
    assert 0.05 < (gains.amax(4) - gains.amin(4)).max() <= 0.1
    assert relight(torch.full((9, 1, 1, 1, 3), 250), 0.2).max() == 255


def test_a_cameras_statistics_are_those_of_its_frames_although_neighbours_are_alike():
    clips = [np.full((4, 1), value, np.float32) for value in range(64)]
    layers = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.BatchNorm1d(1))
    found = measure_statistics(layers, clips)
    assert found["2.running_mean"].item() == pytest.approx(31.5)
    assert found["2.running_var"].item() == pytest.approx((64**2 - 1) / 12, rel=0.02)
    assert (layers[2].running_mean.item(), layers[2].momentum, layers[1].training) == (0, 0.1, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "vit", "clip", "swin"])
def test_it_starts_as_the_frozen_encoder_and_trains_the_chosen_stages(kind):
    trees.image_model(kind, "net")
    config, weights = read_pretrained("net")
    stored = json.loads(json.dumps(config)) | {"attn_implementation": "no such implementation"}  # which is not obeyed
    backbone = ImageBackbone(stored, SIZE, train_from=2)
    backbone.network.load_state_dict(weights)
    clips = torch.randint(256, (3, 2, *SIZE, 3), dtype=torch.uint8)
    if kind in ("resnet", "swin"):  # the others' mean includes the class token
        frozen = ImageEncoder("net", frames=2, size=SIZE, device="cpu").encode(clips).mean(1)
        torch.testing.assert_close(backbone.eval()(clips.flatten(2)), frozen, atol=1e-4, rtol=1e-4)
    backbone.train()(clips[:1, :1].flatten(2)).square().sum().backward()
    (stage,), trained = backbone.stages, [name for name, p in backbone.named_parameters() if p.grad is not None]
    assert stage.endswith(".1") and any(name.startswith(stage) for name in trained)
    assert not [name for name in trained if name.startswith(f"{stage[:-1]}0") or "embed" in name]


@pytest.mark.parametrize(("kind", "layers"), [("resnet", [2, 1]), ("vit", [1, 2])])
def test_stripes_are_the_mean_plus_the_maximum_and_later_stages_are_dropped(kind, layers):
    trees.image_model(kind, "net")
    config, weights = read_pretrained("net")
    backbone = ImageBackbone(config, SIZE, layers, stripes=2).eval()
    backbone.network.load_state_dict(weights)
    dropped = ImageBackbone(config, SIZE, [1]).network.load_state_dict(weights, strict=False).unexpected_keys
    assert dropped and all(".1." in name for name in dropped)
    clips, expected = torch.randint(256, (3, 1, *SIZE, 3), dtype=torch.uint8), []
    for layer, (height, width) in zip(
        sorted(layers), {"resnet": [(8, 4), (4, 2)], "vit": [(8, 4)] * 2}[kind], strict=True
    ):
        places = ImageEncoder("net", (layer,), (height, width), 1, SIZE, device="cpu").encode(clips)
        halves = places.view(3, -1, 2, height * width // 2).transpose(1, 2)
        expected.append((halves.mean(3) + halves.amax(3)).flatten(1))
    torch.testing.assert_close(backbone(clips.flatten(2)), torch.cat(expected, 1), atol=1e-4, rtol=1e-4)
    both = ImageBackbone(config, SIZE, layers, stripes=2, both_sides=True).eval()
    both.load_state_dict(backbone.state_dict())
    mean = (backbone(clips.flatten(2)) + backbone(clips.flip(3).flatten(2))) / 2
    torch.testing.assert_close(both(clips.flatten(2)), mean, atol=1e-5, rtol=1e-5)


def test_the_memory_by_hand():
    memory, labels = torch.tensor([[0.0, 0], [0, 2], [0, 0], [0, 0]]), torch.tensor([1, 3, 3])
    embeddings = torch.tensor([[0.6, 0.8], [1, 0], [0, 1]])
    cosines, targets = classify(memory, embeddings, labels)
    torch.testing.assert_close(cosines, torch.tensor([[0.8, 0], [0, 0], [1, 0]]))
    assert targets.tolist() == [0, -1, -1]
    remember(memory, embeddings, labels)
    torch.testing.assert_close(memory, torch.tensor([[0, 0], [0.18, 1.64], [0, 0], [0.255, 0.255]]))


@pytest.mark.long
def test_linking_passes_the_common_checks():
    check_callback(LinkIdentities(every=2))


@pytest.mark.parametrize(("samples", "classes", "steps"), [(30, 5, 6), (60, 5, 3), (60, 15, 2), (8000, 500, 1)])
def test_a_small_data_set_takes_fewer_steps(people, samples, classes, steps):
    """There are 30 pictures of 5 people."""
    taken = []

    class Count(fedcv.Callback):
        def on_train_end(self, client):
            taken.append(client.steps)

    fit(model(), data(calibration=None), rounds=1, local_steps=6, callbacks=[FewerSteps(samples, classes), Count()])
    assert taken == [steps] * 2


def finetune(rounds=2):
    phases = [Phase(rounds=rounds, local_steps=2), Phase("discriminant", train=False)]
    return {
        "callbacks": [Calibrate(), LinkIdentities(every=2), Discriminant(match=True)],
        "phases": phases,
        "precision": "32-true",
    }


@pytest.mark.slow
def test_finetune_ends_with_the_analysis_of_each_cameras_calibrated_features(people):
    """The same features, stored as files, go through the analysis for a frozen encoder."""
    source = data()
    run = fit(model(discriminant=True, layers=[1, 2], stripes=2), source, wire="fp32", run_dir="run", **finetune())
    trained, rows = fedcv.load_model("run"), ["path,camera,label"]
    features = trained.apply_to(trained.read(source.split.train, None, None), trained.backbone)
    for number, clip in enumerate(source.split.train):
        np.save(f"{number}.npy", features[number, None].numpy())
        rows.append(f"{number}.npy,{clip.camera},{clip.label}")
    Path("features.csv").write_text("\n".join(rows))
    stored = ReIDDataModule("features.csv", test_subjects=[], test_fraction=0, feature_frames=1)
    solved = fit(ReIDClient(backbone="fixed"), stored, callbacks=[Discriminant()], phases=[Phase(train=False)]).model
    ours, theirs = nn.functional.normalize(trained.head(features - trained.centre)), solved(features[:, None])
    torch.testing.assert_close(ours @ ours.T, theirs @ theirs.T, atol=0.02, rtol=0)
    scores = trained.evaluate("people.csv", "run", subjects=list(NAMES[5:]))
    assert scores["unseen/mAP"] == pytest.approx(run.summary["metrics"]["unseen/mAP"], abs=0.02)
    assert not [path for path in Path("run").rglob("*.safetensors") if b"backbone features" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("identities", ["shared", "local"])
def test_under_the_default_policy_finetune_sends_no_row_of_one_person_but_by_a_query(people, identities):
    run = fit(model(discriminant=True), data(identities=identities), site_policy=SitePolicy(), **finetune(4))
    assert run.summary["protection"] == ["secure_sum", "minimum_count"] and not run.model.identities.any()
    assert "down/prototypes" in run.summary["bytes_by_kind"]


def test_people_match_if_they_are_each_others_nearest_and_nearer_than_strangers():
    """Unit vectors at these angles. b's 80 is nearest to a's 90, who has 88. a's 130 and b's 200 are 70° apart, and
    have strangers at 40° and 60°. c's last is not known."""
    degrees = {"a": [0, 90, 130], "b": [5, 88, 80, 200, 260], "c": [12, 300, 0]}
    names = [local_name(camera, n) for camera, own in degrees.items() for n in range(len(own))]
    angles = torch.tensor([angle for own in degrees.values() for angle in own]).deg2rad()
    known = torch.arange(11) < 10
    groups = match_people(torch.stack([angles.cos(), angles.sin()], 1), names, known)
    assert groups.tolist() == [0, 1, 2, 0, 1, 5, 6, 7, 0, 7, 10]


def test_training_finds_out_who_is_who_on_cameras_that_number_people_apart(people):
    """Without the names, camera 2 numbers its people in the other order."""
    header, *rows = Path("people.csv").read_text().split()
    Path("people.csv").write_text(
        "\n".join([header, *(r for r in rows if ",2," not in r), *(r for r in rows[::-1] if ",2," in r)])
    )
    link, source = LinkIdentities(every=1), data(identities="local")
    run = fit(model(erase=0, shift=0), source, rounds=6, callbacks=[Calibrate(), link])
    who = {clip.label: clip.path.name[0] for clip in source.split.train}
    pairs = [
        (who[run.model.classes[first]], who[name]) for name, first in zip(run.model.classes, link.groups, strict=True)
    ]
    assert all(one == other for one, other in pairs) and len(link.groups.unique()) <= 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_one_client_trains_as_lightning_does(people):
    """Both get the same batches, and the same draws for augmentation."""

    class Seeded(ReIDClient):
        def on_train_batch_start(self, batch, batch_idx):
            torch.manual_seed(self.global_step)

    class OneCamera(fedcv.FederatedDataModule):
        def describe(self):
            return source.describe()

        def sites(self):
            return [fedcv.Site("camera", batches, 15)]

    source = data(calibration=None)
    source.setup("fit")
    batches = list(source.sites()[0].train)
    assert batches[0][0].dtype == torch.uint8
    ours, theirs = (model(Seeded, train_from=2, last_stride=1) for _ in range(2))
    for each in (ours, theirs):
        torch.manual_seed(0)
        each.build_once(source.describe())
    start = {name: tensor.clone() for name, tensor in ours.state_dict().items()}
    fit(ours, OneCamera(), rounds=2, wire="fp32", keep_optimizer_state=True, precision="32-true")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    theirs.configure_model = lambda: None
    pl.Trainer(max_epochs=2, accelerator="cpu", limit_val_batches=0, **quiet).fit(
        theirs, torch.utils.data.DataLoader(batches, None)
    )
    assert not ours.identities.any() and theirs.identities.any()  # the client's stay with it
    theirs.identities.zero_()
    assert_same_weights(ours, theirs, 1e-5)
    moved = {name for name, parameter in ours.named_parameters() if not parameter.equal(start[name])}
    assert moved == {name for name, _ in ours.named_parameters() if "stages.0" not in name and "embedder" not in name}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "clients"), [(list, 3), (lambda: [VSNorm(), CVAlign(), SLA(budget=0.9)], 2)])
def test_a_resumed_run_is_the_unbroken_one_and_its_model_scores_alike_without_the_backbones_files(
    people, method, clients
):
    def run(**options):
        return fit(
            model(), data(num_clients=clients), callbacks=[Calibrate(), *method()], precision="32-true", **options
        )

    whole = run(rounds=2)
    run(rounds=1, run_dir="run")
    resumed = run(rounds=2, run_dir="run", ckpt_path="last")
    assert_same_weights(whole.model, resumed.model)
    shutil.rmtree("net")
    scores = fedcv.load_model("run").evaluate("people.csv", "run", subjects=list(NAMES[5:]))
    for name in ("seen/mAP", "unseen/mAP", "uncalibrated/mAP"):
        assert scores[name] == pytest.approx(whole.summary["metrics"][name], abs=0.02)
    assert scores["calibrated"] == ["3"]


# These people differ by their two colours alone, so relighting would turn one into another.
FINETUNE = "method/finetune --model.layers [1,2] --model.stripes 2 --model.relight 0 --trainer.warmup_rounds 1"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["model/resnet18", FINETUNE], ids=["resnet18", "finetune"])
def test_the_command_learns_and_a_new_camera_is_calibrated_searched_and_exported(people, recipe):
    options = "--model.backbone net --model.lr 0.01 --data.encoder.frames 1 --data.encoder.size [32,16]"
    options += " --data.batch_size 8 --data.unseen_cameras 3 --data.test_subjects fay,gus,hal --trainer.run_dir run"
    options += " --trainer.rounds 6 --trainer.evaluate_every 6 --model.train_from 0 --trainer.precision 32-true"
    assert main(f"fit --config reid --config {recipe} --data.path people.csv {options}".split()) == 0
    scores = json.loads(Path("run/summary.json").read_text())["metrics"]
    assert scores["unseen/mAP"] > max(0.9, scores["uncalibrated/mAP"] + 0.1)

    shutil.rmtree("net")
    Path("new.csv").write_text("path\n" + "\n".join(f"{who}2{take}.png" for who in (5, 6, 7) for take in range(3)))
    Path("known.csv").write_text("path,camera,label\n" + "\n".join(f"{n}00.png,1,{NAMES[n]}" for n in (5, 6, 7)))
    trained = fedcv.load_model("run")
    assert trained.calibrate("new.csv", camera="door") == {"door": 9}
    fedcv.save_model(trained, "door.safetensors")
    trained = fedcv.load_model("door.safetensors")
    assert set(trained.cameras) == {"1", "2", "door"}
    found = trained.predict("new.csv", gallery="known.csv", top=1, camera="door")
    assert found["match_label"] == [name for name in NAMES[5:] for _ in range(3)]

    runtime = pytest.importorskip("onnxruntime")
    export_model(trained, "door.onnx", camera="door")
    frames = np.asarray(Image.open("520.png"))[None, None]
    (theirs,) = runtime.InferenceSession("door.onnx").run(None, {"frames": frames})
    ours = trained.apply_to(trained.read("new.csv", "door", None), trained)
    np.testing.assert_allclose(theirs[0], ours[0], atol=1e-4)


@pytest.mark.slow
def test_actions_are_learnt_from_frames_with_an_unlabelled_camera():
    trees.image_model("resnet", "net")
    for label, camera, take in np.ndindex(2, 2, 4):
        trees.film(f"clips/{camera}/{label}/{take}.mp4", label)
    clips = ClipDataModule(
        "clips", encoder=Pixels(2, (16, 16)), unlabelled_cameras=1, test_fraction=0.25, batch_size=5, calibration="test"
    )
    run = fit(
        model(ActionClient, mirror=True, erase=0, lr=0.03),
        clips,
        callbacks=[Calibrate(), LabelsFirst(0.5)],
        rounds=2,
        local_epochs=4,
    )
    assert run.summary["metrics"]["seen/top1"] == 1
    assert run.model.predict("clips/0/1/0.mp4", camera="0")["label"] == ["1"]
    assert not run.model.timeline("clips/0/1/0.mp4", camera="0").faults


@pytest.mark.slow
def test_real_sites_keep_their_statistics_and_with_local_identities_their_names(people):
    sites = {site: data(only_cameras=camera, identities="local") for camera, site in enumerate("abc", 1)}
    options = {"server_data": data(identities="local"), "policy": SitePolicy(), "rounds": 1, "run_dir": "server"}
    run = deploy(partial(model, train_from=2), sites, lambda: {"callbacks": [Calibrate()]}, **options)
    hosts = run.wires.hosts
    assert run.summary["protection"] == ["secure_sum", "minimum_count"]
    folders = "server", hosts["a"].folder, hosts["b"].folder
    assert [list(fedcv.load_model(folder).cameras) for folder in folders] == [[], ["1"], ["2"]]
    said = repr([answer for *_, answer in run.wires.log])
    assert "camera 2, person 5" in said and not re.search(f"[' ]({'|'.join(NAMES)})[',]", said)


@pytest.mark.slow
def test_what_does_not_fit_is_refused(people):
    source = data()
    source.setup("fit")
    frozen = source.describe() | {"encoder": {"encoder": None}}
    Path("empty").mkdir()
    for options, description, cause in (
        ({"backbone": "fixed"}, source.describe(), "method/ridge and the Transformer need a frozen encoder"),
        ({"backbone": "fixd"}, frozen, "Did you mean fixed.*fedcv.video.Pixels"),
        ({"backbone": "empty"}, source.describe(), "model.backbone: cannot load .*empty. Give a model's name"),
        ({"layers": [3]}, source.describe(), "model.layers: the backbone has the stages 1 to 2"),
        ({"stripes": 5}, source.describe(), "model.stripes is 5, and the backbone's features have 4 rows"),
        ({"train_from": 4}, source.describe(), "the stages 1 to 2"),
    ):
        with pytest.raises(FedCVError, match=cause):
            model(**options).build_once(description)


@pytest.mark.slow
def test_a_batch_too_large_for_memory_loses_no_round(people, monkeypatch):
    def run(batch_size, **options):
        return fit(model(), data(batch_size=batch_size), callbacks=[Calibrate()], run_dir="run", **options)

    each = run(8, rounds=1, precision="32-true").model.backbone._bytes_a_picture
    assert each > 4 * 8 * 16 * 8  # the stem's output alone
    monkeypatch.setattr("fedcv.video.models.backbone.memory_limit", lambda device: 6 * each)
    with pytest.raises(FedCVError, match=r"A batch of 8 pictures needs .* Lower data\.batch_size"):
        run(8, rounds=2, ckpt_path="last", precision="32-true")
    assert {sent.round for sent in run(4, rounds=2, ckpt_path="last", precision="32-true").trained()} == {2}


@pytest.mark.slow
def test_a_full_disk_keeps_what_was_cached_and_an_unreadable_picture_is_named(people, monkeypatch, caplog):
    save, room = np.save, iter(range(3))

    def save_while_there_is_room(*arguments, **options):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(FedCVError, match=r"No space left.*data\.cache_dir"):
        patch.setattr(np, "save", save_while_there_is_room)
        data().setup("fit")
    kept = set(Path("cache").rglob("*.npy"))
    Path("000.png").write_bytes(b"not a picture")
    (source := data()).setup("fit")
    assert len(kept) == 3 and kept < set(Path("cache").rglob("*.npy")) and not list(Path("cache").rglob("*.partial"))
    assert "000.png" in caplog.text and len(source.split.train) == 29


def test_cv_align_leaves_unlinked_identities_alone(people):
    """It would take one person on two cameras for two, and push them apart."""
    plain, aligned = (
        fit(model(), data(identities="local"), rounds=2, callbacks=[Calibrate(), *more]) for more in ([], [CVAlign()])
    )
    assert_same_weights(aligned.model, plain.model)
    assert aligned.summary["bytes_per_client"] == plain.summary["bytes_per_client"]


def test_cameras_are_calibrated_in_the_runs_precision(people):
    types = set()

    class Watched(ReIDClient):
        def build(self, data):
            super().build(data)
            first = next(layer for layer in self.modules() if isinstance(layer, nn.Conv2d))
            first.register_forward_hook(lambda _, __, output: types.add(output.dtype))

    fit(model(Watched, discriminant=True), data(), **finetune(1) | {"precision": "bf16-mixed"})
    assert types == {torch.bfloat16}


@pytest.mark.slow
def test_the_command_of_the_page_on_backbones():
    trees.image_model("resnet", "net")
    rows = ["path,camera,label"]
    for label, camera, take in np.ndindex(2, 3, 3):
        trees.film(f"clips/{camera}{label}{take}.mp4", label)
        rows.append(f"{camera}{label}{take}.mp4,{camera + 1},{label}")
    Path("clips/clips.csv").write_text("\n".join(rows))
    command = blocks("docs/backbones.md", "sh")[0]
    small = "--model.backbone net --data.encoder.frames 2 --data.encoder.size [16,16] --trainer.rounds 1"
    assert main([*command.split()[1:], *small.split()]) == 0
    assert "unseen/top1" in json.loads(Path("runs/1/summary.json").read_text())["metrics"]
