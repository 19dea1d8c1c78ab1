"""FedBN (Li et al., ICLR 2021)."""

from typing import Literal

from lightning.pytorch import LightningModule
from torch import nn

from callbacks.support import tensors_of
from callbacks.vs_norm import VSNorm
from fedcv import Callback
from fedcv.errors import require


class FedBN(VSNorm):
    """All BatchNorm state stays with its client: scale, shift, running statistics and their counter.

    Args:
        all_norms: Keep every type of norm local, for models such as Transformers that have no BatchNorm.
        unseen: The norms of the global model: the clients' sample-weighted "mean", or the "initial" values.
    """

    fixed = ("all_norms",)
    single_replies = ()
    means = ("norms",)
    any_device = True

    def __init__(self, all_norms: bool = False, unseen: Literal["mean", "initial"] = "mean") -> None:
        super().__init__(unseen)
        self.all_norms = all_norms
        if not all_norms:
            self.types = (nn.modules.batchnorm._BatchNorm,)

    def setup(self, model: LightningModule) -> None:
        require(
            tensors_of(model, self.types),
            f"FedBN would be plain FedAvg, because {type(model).__name__} has no "
            + ("normalisation layer." if self.all_norms else "BatchNorm. Set all_norms to keep other norms local."),
        )
        super().setup(model)

    def conflict(self, other: Callback) -> str | None:
        return "both keep norms local, and VSNorm covers all that FedBN does" if isinstance(other, VSNorm) else None
