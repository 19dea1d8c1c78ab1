"""A federation that trains in a fraction of a second, and has what tends to break algorithms."""

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from fedcv import losses
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.module import ClientModule

_FEATURES, _CLASSES = 6, 3


class _Block(nn.Module):
    def __init__(self, width: int, norm: nn.Module) -> None:
        super().__init__()
        self.norm, self.linear = norm, nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.3 * self.linear(self.norm(x)).tanh()


class ToyModel(ClientModule):
    """A classifier with twelve blocks, BatchNorm, LayerNorm and dropout."""

    terms = ("cross_entropy",)
    num_classes, embedding_dim = _CLASSES, 8

    def __init__(self, loss_weights: dict[str, float] | None = None) -> None:
        super().__init__(loss_weights)
        width = self.embedding_dim
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            norms = [nn.BatchNorm1d(width) if i == 5 else nn.LayerNorm(width) for i in range(12)]
            self.stem = nn.Sequential(nn.Linear(_FEATURES, width), nn.BatchNorm1d(width), nn.Dropout(0.1))
            self.blocks = nn.Sequential(*(_Block(width, norm) for norm in norms))
            self.head = nn.Linear(width, _CLASSES)

    def embed(self, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        return self.blocks(self.stem(batch[0])), batch[1]

    def loss_terms(self, batch: list[Tensor], embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"cross_entropy": losses.cross_entropy(self.head(embedding), labels)}

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        embedding, labels = self.embed(batch)
        logits = self.head(embedding)
        self.log("loss", losses.cross_entropy(logits, labels))
        self.log("top1", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class ToyData(FederatedDataModule):
    """Random classes, shifted differently at each site. The last site only scores."""

    def __init__(self, sizes: tuple[int, ...] = (4, 6, 8, 12, 16), batch_size: int = 8) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        centres = 2 * torch.randn(_CLASSES, _FEATURES, generator=generator)

        def draw(count: int, shift: Tensor) -> TensorDataset:
            labels = torch.randint(_CLASSES, (count,), generator=generator)
            return TensorDataset(centres[labels] + shift + torch.randn(count, _FEATURES, generator=generator), labels)

        shifts = 0.5 * torch.randn(len(sizes) + 1, _FEATURES, generator=generator)
        self._train = [draw(size, shift) for size, shift in zip(sizes, shifts, strict=False)]
        self._test = [DataLoader(draw(16, shift), batch_size=16) for shift in shifts]
        self._batch_size = batch_size

    def sites(self) -> list[Site]:
        clients = [
            Site(f"client {i}", DataLoader(train, self._batch_size, shuffle=True), len(train), None, test, ("seen",))
            for i, (train, test) in enumerate(zip(self._train, self._test, strict=False))
        ]
        return [*clients, Site("newcomer", test=self._test[-1], groups=("unseen",))]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(ConcatDataset(self._train), self._batch_size, shuffle=True)
