"""The options that a run does not read, and a warning of those that the user gave."""

from typing import Any

from fedcv.errors import warn_unused
from fedcv.run.trainer import Trainer
from fedcv.study.options import set_by_user

_FOR_TRAINING = (
    *("trainer.local_epochs", "trainer.local_steps", "trainer.lr_schedule", "trainer.lr_scale"),
    *("trainer.warmup_rounds", "trainer.accumulate_grad_batches", "trainer.gradient_clip_val"),
    *("trainer.keep_optimizer_state", "model.lr", "model.optimizer", "model.weight_decay", "model.momentum"),
    *("model.label_smoothing", "model.loss_weights", "model.temperature", "model.confidence", "model.margin"),
    "model.batch_softmax",
)
_FOR_A_FEDERATION = ("trainer.participation", "trainer.wire", "trainer.partitioner")
_FOR_A_TRANSFORMER = (
    *("model.width", "model.depth", "model.heads", "model.mlp_ratio", "model.dropout", "model.norm"),
    *("model.nuisance_rank", "model.correction"),
)
_FOR_AN_IMAGE_MODEL = (
    *("model.layers", "model.stripes", "model.train_from", "model.last_stride"),
    *("model.shift", "model.erase", "model.relight", "model.both_sides"),
)


def unused_options(trains: bool, pooled: bool, backbone: str | None) -> dict[str, str]:
    """By option, why such a run does not read it."""
    on_latents = backbone in ("transformer", "fixed")
    rules = (
        (not trains, "this method solves for its model, and trains nothing", _FOR_TRAINING),
        (pooled, "the data is pooled", _FOR_A_FEDERATION),
        (backbone == "fixed", "model.backbone is fixed", _FOR_A_TRANSFORMER),
        (on_latents, "model.backbone is not an image model", _FOR_AN_IMAGE_MODEL),
        (
            backbone is not None and not on_latents,
            "model.backbone is an image model",
            (*_FOR_A_TRANSFORMER, "model.crop", "model.random_features"),
        ),
        (backbone == "transformer", "model.backbone is not fixed", ("model.random_features",)),
    )
    return {option: reason for applies, reason, options in rules if applies for option in options}


def warn_of_unused(arguments: list[str], trainer: Trainer, model: Any) -> None:
    """The shipped configs set such options too, for other methods' sake, and that draws no warning."""
    given = set_by_user(arguments)
    for option, reason in unused_options(
        trainer.plan.trains, trainer.plan.pooled, model.hparams.get("backbone")
    ).items():
        if option in given:
            warn_unused(option, reason)
