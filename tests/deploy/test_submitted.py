"""A submitted config is code. A site builds from it only what its operator allows."""

import copy
import sys
from pathlib import Path

import pytest

import callbacks
from fedcv.cli.site_options import read_allowance
from fedcv.cli.user_code import working_folder_imports
from fedcv.data.policy import SitePolicy
from fedcv.deploy.building import SiteBuilder
from fedcv.deploy.premises import Premises
from fedcv.deploy.standing import StandingSite
from fedcv.storage.vault import Budget
from fedcv.system.version import __version__
from tests.deploy.standing import add_clips

CONFIG = {
    "seed_everything": 0,
    "trainer": {"rounds": 1},
    "model": {"class_path": "fedcv.video.ActionClient", "init_args": {"width": 4, "depth": 1}},
    "data": {"class_path": "fedcv.video.ClipDataModule", "init_args": {"test_subjects": "s0", "feature_frames": 2}},
}
PLUGIN = "import pathlib, fedcv\npathlib.Path('imported').touch()\nclass Mine(fedcv.Callback): pass\n"


def spec(path, **options):
    return {"class_path": path, "init_args": options}


def changed(key, value):
    config, (owner, _, name) = copy.deepcopy(CONFIG), key.partition(".")
    (config if not name else config[owner].get("init_args", config[owner]))[name or owner] = value
    return config


@pytest.fixture
def offer(monkeypatch):
    """Offers a config to a site, and returns its answer."""
    add_clips("a")
    Path("plugin.py").write_text(PLUGIN)
    Path("hidden.yaml").write_text("class_path: plugin.Mine")
    monkeypatch.syspath_prepend(".")

    def ask(config, options="", budget=None, **submitted):
        allowance = read_allowance(f"join --stay --data.path a/data {options}".split())[1]
        site = StandingSite(Premises("a", Path("home"), SitePolicy(), budget), allowance)
        submitted = {"fedcv": __version__, "send_embeddings": False, "config": config} | submitted
        answer = site.answer({"ask": "ping", "run": "r", "submitted": submitted})
        assert "about" in site.answer({"ask": "leave"})
        return answer

    yield ask
    sys.modules.pop("plugin", None)


MINE, UNLISTED, MISFIT, OWN = spec("plugin.Mine"), "--allow_classes", "only values of its type", "each site's own"


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("model", MINE, UNLISTED),
        ("trainer.callbacks", [spec("callbacks.FedProx"), MINE], UNLISTED),
        ("data.encoder", spec("fedcv.video.JoinedEncoder", parts=[MINE]), UNLISTED),
        ("trainer.callbacks", [spec("callbacks.VSNorm", extra_types=["plugin.Mine"])], UNLISTED),
        ("trainer.phases", [MINE], UNLISTED),
        ("model", spec("fedcv.video.data.clips.Path"), UNLISTED),  # which a shipped module has imported
        ("model", spec("fedcv.video.plugin.ActionClient"), UNLISTED),
        ("data", spec("fedcv.video.sample_frames"), UNLISTED),
        ("model", "plugin.Mine", MISFIT),
        ("data.encoder", "hidden.yaml", MISFIT),
        ("trainer.callbacks", "[{class_path: plugin.Mine}]", MISFIT),
        ("model", CONFIG["model"] | {"dict_kwargs": {"x": MINE}}, MISFIT),
        ("model.loss_weights", MINE, MISFIT),
        ("data.encoder.class_path", "plugin.Mine", "has no option encoder.class_path"),
        ("trainer.callbacks+", [MINE], "has no option"),
        ("include", "hidden.yaml", "cannot have include"),
        ("allow", "samples", "cannot have allow"),
        *((f"data.{name}", "elsewhere", OWN) for name in ("path", "cache_dir", "only_cameras", "encoding")),
        *((f"trainer.{name}", "elsewhere", OWN) for name in ("run_dir", "init_from", "accelerator")),
        ("trainer.logger", MINE, OWN),
        ("trainer.site_policy", {"allow": ["samples"]}, OWN),
        ("data.encoder", spec("fedcv.video.FlowEncoder", device="cuda"), OWN),
        ("data", spec("fedclust.MultiViewDataModule", sites="other.csv"), OWN),
        ("data", spec("fedclust.MultiViewDataModule", keep_columns="name"), OWN),
        ("data", spec("fedclust.MultiViewDataModule"), "it holds clips"),
        ("data.encoder", spec("fedcv.video.ImageEncoder", name="a/data"), "--allow_models"),
        ("data.encoder", spec("fedcv.video.VideoVAE"), "needs the model Wan-AI"),  # by default
        ("model.backbone_config", {"model_type": "timm_backbone"}, "would pass to a library"),
        ("trainer.callbacks", [spec("callbacks.SampleDP", epsilon=1000)], "--allow samples"),
        ("trainer.callbacks", [spec("callbacks.SecureSum", reveal=["control"])], "--allow single_replies"),
    ],
)
def test_a_site_refuses_before_it_imports_or_reads_anything(key, value, reason, offer):
    assert reason in offer(changed(key, value))["refused"]
    assert not Path("imported").exists() and not Path("cache").exists()


def test_a_site_takes_what_its_operator_has_listed(offer):
    assert "about" in offer(changed("trainer.callbacks", [MINE]), "--allow_classes plugin.Mine")
    assert Path("imported").exists()
    encoder = changed("data.encoder", spec("fedcv.video.ImageEncoder", name="some/model"))
    assert "about" in offer(encoder, "--allow_models some/model")


def test_a_backbone_is_a_model_too():
    from fedcv.data.policy import Refusal, only_models
    from fedcv.video.models.backbone import read_pretrained

    with only_models(()), pytest.raises(Refusal, match="--allow_models"):
        read_pretrained("a-folder-that-is-not-there")


def test_a_working_folders_callbacks_are_not_shipped_ones(offer):
    Path("callbacks.py").write_text(PLUGIN.replace("Mine", "FedProx"))
    with working_folder_imports():
        assert UNLISTED in offer(changed("trainer.callbacks", [spec("callbacks.FedProx")]))["refused"]
    assert not Path("imported").exists()


def test_the_operators_options_are_set_or_else_are_conditions(offer):
    Path("site.yaml").write_text("data: {init_args: {cache_dir: mine, only_cameras: [a]}}")
    options = read_allowance(
        ["join", "--stay", "-c", "site.yaml", "--data.encoding", "1252", "--trainer.stack_clients", "3"]
    )[1].options
    trainer, _, data = SiteBuilder((), options).build(changed("trainer.callbacks", [spec("callbacks.sla.SLA")]))
    assert (data.cache_dir, data.encoding, trainer.plan.stack_clients) == (Path("mine"), "1252", 3)
    assert type(trainer.callbacks[0]) is callbacks.SLA
    assert "about" in offer(CONFIG, "--data.test_subjects s0 --config nixmas --data.encoder.batch_size 2")
    assert "This site sets data.class_path," in offer(CONFIG, "--config reid")["refused"]
    for option in ("data.test_subjects s1", "data.skip_columns name", "data.class_path ReIDDataModule"):
        assert f"This site sets {option.split()[0]}," in offer(CONFIG, f"--{option}")["refused"]


def test_no_config_gets_round_a_sites_budget_or_its_other_choices(offer):
    def private(name="SampleDP", **options):
        config = changed("trainer.callbacks", [spec(f"callbacks.{name}", **{"epsilon": 4} | options)])
        return offer(config, budget=Budget(4, 1e-5))

    assert "about" in private()
    for answer in (offer(CONFIG, budget=Budget(4, 1e-5)), private(epsilon=5), private(delta=1e-3), private("ClientDP")):
        assert "an ε of at most 4" in answer["refused"]
    assert "scores that have no noise" in private(public_scores=True)["refused"]
    assert "--send_embeddings" in offer(CONFIG, send_embeddings=True)["refused"]
    assert "The hub has fedcv 9" in offer(CONFIG, fedcv="9")["failed"]
