"""What a site lets out, and which pretrained models it lets in."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from fedcv.errors import FedCVError, require, require_choice

MINIMUM = 5
SINGLE_REPLIES, SAMPLES = PERMISSIONS = "single_replies", "samples"
_models: ContextVar[Container[str] | None] = ContextVar("models", default=None)


class Refusal(FedCVError):
    """What a site's policy does not let it do. The text is told to the server, and ends the run for everyone."""

    @classmethod
    def of(cls, reason: str, *permissions: str) -> "Refusal":
        names = ",".join(name for name in PERMISSIONS if name in permissions)
        return cls(
            f"{reason}. To permit that, every site must join with --allow {names}. In a simulation, set "
            f"trainer.site_policy.allow to [{names}]."
        )


@dataclass(frozen=True)
class SitePolicy:
    """The rules that a site holds its replies to, whatever the server asks.

    Scores travel as the states of metrics, without a secure sum. Unless samples are allowed:

    - A client that scores fewer samples than the minimum sends nothing. Nor does it send a logged value with a smaller
      ``batch_size``.
    - A state with a row for each class, such as a confusion matrix, leaves out the classes with fewer samples. The
      score is exact for the rest. A micro average is sent as totals over all classes, and covers every sample.
    - A state whose rows the site cannot count, such as a binned curve or a maximum, stays there. A metric of your own
      can name the axis of classes in each table of counts, as in ``class_axes = {"table": 1}``.

    Args:
        minimum: The fewest samples behind any row of a total that the server can read.
        allow: With single_replies, replies may travel without a secure sum. With samples, what describes single
            samples may leave, and so no minimum holds.
    """

    minimum: int = MINIMUM
    allow: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(
            self.minimum >= MINIMUM,
            f"A site's minimum count must be at least {MINIMUM}, not {self.minimum}. To lift it, allow {SAMPLES}.",
        )
        for permission in self.allow:
            require_choice("A site's policy", "allow", permission, PERMISSIONS)
        object.__setattr__(self, "allow", tuple(sorted(set(self.allow))))

    @property
    def fewest(self) -> int:
        """The minimum that is in force."""
        return 1 if SAMPLES in self.allow else self.minimum

    def refuse_unless_allowed(self, reason: str, *needed: str) -> None:
        if not set(needed) <= set(self.allow):
            raise Refusal.of(reason, *needed, *self.allow)

    def __str__(self) -> str:
        replies = "single replies" if SINGLE_REPLIES in self.allow else "a secure sum"
        return f"{replies} and " + ("no minimum count" if self.fewest == 1 else f"a minimum count of {self.minimum}")


def strictest(policies: Iterable[SitePolicy]) -> SitePolicy:
    """The policy of a run, which breaks no site's own."""
    policies = list(policies)
    allowed = tuple(name for name in PERMISSIONS if all(name in policy.allow for policy in policies))
    return SitePolicy(max(MINIMUM, *(policy.fewest for policy in policies)), allowed)


@contextmanager
def only_models(names: Container[str]) -> Iterator[None]:
    """Inside, ``check_model`` refuses any other."""
    token = _models.set(names)
    try:
        yield
    finally:
        _models.reset(token)


def check_model(name: str) -> None:
    """Whatever downloads or reads a pretrained model calls this first, since a submitted config may have named it."""
    if (allowed := _models.get()) is not None and name not in allowed:
        raise Refusal(f"The run needs the model {name}. To permit that, the site must list it in --allow_models.")
