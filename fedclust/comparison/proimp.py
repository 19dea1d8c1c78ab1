"""ProImp (Li et al., IJCAI 2023)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedclust.comparison.base import CentralClient
from fedclust.comparison.parts import entropy, imbalance, matching, nce, unit
from fedclust.data.batches import Batch
from fedclust.models.autoencoders import mlp
from fedclust.models.units import common_unit
from fedcv.errors import NotApplicableError, require_positive

_SHARPNESS, _PROTOTYPE_COSINE = 0.02, 0.75


def _normed(widths: Sequence[int], dropouts: int = 0) -> nn.Sequential:
    """Linear layers with batch norm and ReLU between them, and dropout after the first few."""
    layers: list[nn.Module] = []
    *hidden, last = list(mlp(*widths))[::2]
    for number, linear in enumerate(hidden):
        layers += [linear, nn.BatchNorm1d(widths[number + 1]), nn.ReLU(), *[nn.Dropout(0.2)] * (number < dropouts)]
    return nn.Sequential(*layers, last)


class Attended(NamedTuple):
    """One view's samples s [B, d], attention A [B, K], and values of samples R [B, d] and of prototypes P [K, d]."""

    samples: Tensor
    attention: Tensor
    sample_values: Tensor
    prototype_values: Tensor


class DualAttention(nn.Module):
    """Samples attend to K prototypes, and each is then described by the other."""

    def __init__(self, width: int, clusters: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(clusters, width)))
        self.sample_norm, self.prototype_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.queries, self.keys, self.sample_values, self.prototype_values = (nn.Linear(width, width) for _ in range(4))

    def forward(self, samples: Tensor) -> Attended:
        s, c = self.sample_norm(samples), self.prototype_norm(unit(self.prototypes))
        attention = (self.queries(s) @ self.keys(c).T / s.shape[1] ** 0.5).float().softmax(1)
        return Attended(samples, attention, self.sample_values(s), self.prototype_values(c))

    def described(self, own: Attended) -> Tensor:
        """The prototypes, u = n(Aᵀ R) + c."""
        return unit(own.attention.T @ own.sample_values) + unit(self.prototypes)


def attention_loss(attention: Tensor) -> Tensor:
    """log K − H(mean A) + 0.02 mean H(A): all prototypes are used, and each sample chooses few."""
    return imbalance(attention) + _SHARPNESS * entropy(attention).mean()


class ProImp(CentralClient):
    """A missing view is imputed from that view's prototypes, with the sample's attention in the view that it has.

    Its phases are samples, and then prototypes, which adds the loss between the two views' prototypes. Unlike
    the authors' code (GitHub XLearning-SCU/2023-IJCAI-ProImp), both views pass the shared batch norm together.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The widths of an encoder's hidden layers.
        width: The width of all that follows.
        lr: Adam's learning rate.
    """

    trains_on_complete, starts = True, 10
    terms = ("samples", "attention", "prototypes")
    phases = ("samples", "prototypes")
    order: Tensor

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (1024, 1024, 1024),
        width: int = 256,
        lr: float = 1e-3,
    ) -> None:
        super().__init__(num_clusters, lr)
        require_positive("model", width=width, hidden=min(hidden, default=1))
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        if len(self.widths) > 2:
            raise NotApplicableError(
                f"ProImp takes two views, and the data has {len(self.widths)}. Choose two with data.views."
            )
        hidden, width = self.hparams["hidden"], self.hparams["width"]
        self.encoders = nn.ModuleList(_normed((inputs, *hidden, width), dropouts=2) for inputs in self.widths)
        self.attentions: Any = nn.ModuleList(DualAttention(width, self.num_clusters) for _ in self.widths)
        self.shared, self.output = _normed([width] * 3), nn.Linear(width, width)
        self.sample_head, self.prototype_head = _normed([width] * 4), _normed([width] * 4)
        self.register_buffer("order", torch.arange(self.num_clusters))  # of the second view's prototypes
        return 2 * width

    def scale_of(self, view: int, values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """One mean and one deviation for the whole view, once its columns have one unit."""
        origins, sizes = common_unit(values[present], self.is_table(view))
        cells = ((values - origins) / sizes * present[:, None])[~values.isnan()]
        return origins + sizes * cells.mean(), sizes * cells.std()

    def attend(self, views: dict[int, Tensor]) -> dict[int, Attended]:
        """The views pass the shared layers together, so that those layers' statistics suit both in prediction."""
        shared = self.shared(torch.cat([unit(self.encoders[view](values)) for view, values in views.items()]))
        parts = shared.unflatten(0, (len(views), -1))
        return {view: self.attentions[view](parts[number]) for number, view in enumerate(views)}

    def recovered(self, own: Attended, attention: Tensor, prototype_values: Tensor) -> Tensor:
        """y = W (n(A P) + n(s))."""
        return self.output(unit(attention @ prototype_values) + unit(own.samples))

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        if len(batch.rows) < 2:
            return None
        found = self.attend(self.scaled(batch))
        samples = [unit(self.sample_head(self.recovered(v, v.attention, v.prototype_values))) for v in found.values()]
        terms = {"samples": nce(samples[0], samples[1], 0.5)}
        terms["attention"] = (attention_loss(found[0].attention) + attention_loss(found[1].attention)) / 2
        if self.phase == "prototypes":
            one, other = (unit(self.prototype_head(self.attentions[v].described(found[v]))) for v in range(2))
            terms["prototypes"] = nce(one, other[self.order], 2.0, _PROTOTYPE_COSINE)
        return self.weigh_terms(terms, len(batch.rows))

    def on_train_end(self) -> None:
        if self.phase == "samples":
            with torch.no_grad():
                found = self.eval().attend(self.scaled(samples := self.all_samples()))
            self.order.copy_(matching(*(found[view].attention[samples.present.all(1)] for view in range(2))))
        super().on_train_end()

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        """[n(y¹), n(y²)]."""
        blank = {view: self.centres.new_zeros(len(present), width) for view, width in enumerate(self.widths)}
        found, parts = self.attend(blank | views), []
        for view, order in enumerate((self.order, self.order.argsort())):
            own, other = found[view], found[1 - view]
            direct = self.recovered(own, own.attention, own.prototype_values)
            imputed = self.recovered(other, other.attention[:, order], own.prototype_values)
            parts.append(unit(torch.where(present[:, view, None], direct, imputed)))
        return torch.cat(parts, 1)
