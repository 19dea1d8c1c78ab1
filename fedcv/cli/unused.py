"""Warning of options that the user gave, and that this run does not read."""

from typing import Any

from fedcv.errors import warn_unused
from fedcv.run.trainer import Trainer
from fedcv.study.options import set_by_user

_FOR_TRAINING = (
    *(
        "trainer.local_epochs",
        "trainer.local_steps",
        "trainer.lr_schedule",
        "trainer.lr_scale",
        "trainer.warmup_rounds",
    ),
    *("trainer.accumulate_grad_batches", "trainer.gradient_clip_val", "trainer.keep_optimizer_state"),
    *("model.lr", "model.optimizer", "model.weight_decay", "model.momentum", "model.label_smoothing"),
)
_FOR_A_FEDERATION = ("trainer.participation", "trainer.wire", "trainer.partitioner")
_FOR_A_TRANSFORMER = ("model.width", "model.depth", "model.heads", "model.mlp_ratio", "model.dropout", "model.norm")


def warn_of_unused(arguments: list[str], trainer: Trainer, model: Any) -> None:
    """The shipped configs set such options too, for other methods' sake, and that draws no warning."""
    backbone, given = model.hparams.get("backbone"), set_by_user(arguments)
    for applies, reason, options in (
        (not trainer.plan.trains, "this method solves for its model, and trains nothing", _FOR_TRAINING),
        (trainer.plan.pooled, "the data is pooled", _FOR_A_FEDERATION),
        (backbone == "fixed", "model.backbone is fixed", _FOR_A_TRANSFORMER),
        (backbone == "transformer", "model.backbone is not fixed", ("model.random_features",)),
    ):
        for option in options if applies else ():
            if option in given:
                warn_unused(option, reason)
