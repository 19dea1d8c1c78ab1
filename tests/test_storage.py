"""Stored class paths, and upgrades that the runs in tests/releases do not reach."""

import pkgutil
from pathlib import Path

import pytest
import yaml

from fedcv.storage import names
from fedcv.storage.upgrades import upgrade_checkpoint
from fedcv.video import MotionEncoder
from tests.cli.test_command import run


@pytest.mark.parametrize("path", names._EXPORTED_BY)
def test_a_stored_path_leads_to_its_class_which_is_stored_under_it_again(path):
    assert names.stored_name(pkgutil.resolve_name(names.with_current_paths(path))) == path


def test_a_users_class_is_not_taken_for_ours_of_the_same_name():
    assert names.stored_name(type("MotionEncoder", (MotionEncoder,), {"__module__": "mine"})) == "mine.MotionEncoder"
    for path in ("my.fedclust.data.Digits", "fedclust.data.Digits2"):
        assert names.with_current_paths(path) == path


def test_a_stored_config_may_name_classes_by_the_modules_that_held_them(capsys):
    Path("stored.yaml").write_text(
        "model: fedcv.video.action.ActionClient\n"
        "data: {class_path: fedcv.video.data.ClipDataModule, init_args: {encoder: fedcv.video.encoders.FlowEncoder}}"
    )
    assert run("fit --config stored.yaml --print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["class_path"] == "fedcv.video.ActionClient"
    assert config["data"]["init_args"]["encoder"]["class_path"] == "fedcv.video.FlowEncoder"


@pytest.mark.parametrize(("callback", "kept"), [("LabelsFirst", {1}), ("Consensus", {0, 1})])
def test_clients_that_a_checkpoint_holds_back_for_labels_first_are_free_to_train_later(callback, kept):
    versions = {"parts": {0: [[], ["w"]], 1: [["w"], ["w"]]}}
    state = upgrade_checkpoint(
        {"identity": {"callbacks": [callback]}, "server": {"catalogue": versions, "callbacks": [{}]}}
    )
    assert state["server"]["catalogue"]["parts"].keys() == kept
