"""A run under a site's policy: the callbacks that hold it to that, and the methods that need more than it allows."""

from collections.abc import Iterable, Iterator

from fedcv.data.policy import PERMISSIONS, SAMPLES, SINGLE_REPLIES, Refusal, SitePolicy
from fedcv.data.sites import Site
from fedcv.engine.callback import Callback, having
from fedcv.engine.plan import Plan
from fedcv.engine.roles import Codec, Guard, Summation, find_guard, find_summation
from fedcv.errors import listing
from fedcv.privacy.gate import MINIMUM_COUNT, NOISE, PUBLIC_COUNTS, SECURE_SUM, Gate
from fedcv.privacy.mechanism import DifferentialPrivacy, find_privacy
from fedcv.privacy.minimum import MinimumCount
from fedcv.privacy.secure import MaskedSum
from fedcv.privacy.secure_server import PROTOCOL

_MOST_EPSILON, _MOST_DELTA = 10.0, 0.01
"""Up to these, noise takes the place of the minimum count."""
_PUBLIC = (*PUBLIC_COUNTS, PROTOCOL)
_MASKING = ("on_request", "on_send", "fewest", "unseal")


class SitesSum(MaskedSum):
    """The secure sum that a policy adds. A private run keeps all of its noise, and so the guarantee of its config."""

    shares_noise = False


def protect(callbacks: list[Callback], policy: SitePolicy) -> list[Callback]:
    """The run's callbacks under a policy, in running order. Raises ``Refusal`` if they need more than it allows."""
    summation = find_summation(callbacks)
    place = callbacks.index(summation) if summation else len(callbacks)
    needs = [need for callback in callbacks for need in _needs(callback)]
    for late in having("on_send", callbacks[place + 1 :]):
        needs += [(name, f"{type(late).__name__} edits replies after the site's last check") for name in PERMISSIONS]
    if missing := [(permission, reason) for permission, reason in needs if permission not in policy.allow]:
        reasons = "; ".join(dict.fromkeys(reason for _, reason in missing))
        raise Refusal.of(reasons, *policy.allow, *(permission for permission, _ in missing))
    counts = policy.fewest > 1 and not find_privacy(callbacks)
    added: list[Callback] = [MinimumCount(), Gate(policy)] if counts else [Gate(policy)]
    if summation is None and SINGLE_REPLIES not in policy.allow:
        added.append(SitesSum())
    return [*callbacks[:place], *added, *callbacks[place:]]


def _needs(callback: Callback) -> Iterator[tuple[str, str]]:
    """The permissions that it needs, each with what it would reveal."""
    name = type(callback).__name__
    single = [kind for kind in callback.single_replies or () if kind not in _PUBLIC]
    if callback.discloses:
        yield SAMPLES, f"{name} would send {callback.discloses}"
    if isinstance(callback, Summation):
        if not _masks(callback):
            yield SINGLE_REPLIES, f"{name} is not fedcv's secure sum, so the server may see each client's own replies"
        elif shown := sorted(kind for kind in getattr(callback, "reveal", ()) if kind not in _PUBLIC):
            yield SINGLE_REPLIES, f"{name}.reveal would show the server each client's own {listing(shown)}"
    elif isinstance(callback, Codec):
        yield SINGLE_REPLIES, f"{name} has the server decode each client's own update"
    elif single:
        yield SINGLE_REPLIES, f"{name} would show the server each client's own {listing(single)}"
    elif callback.single_replies is None and having("on_reply", [callback]):
        yield SINGLE_REPLIES, f"{name} would show the server each client's whole reply, in on_reply"
    if isinstance(callback, Guard) and not isinstance(callback, DifferentialPrivacy):
        yield SAMPLES, f"{name} would answer queries in the minimum count's place"
    if isinstance(callback, DifferentialPrivacy) and (callback.epsilon > _MOST_EPSILON or callback.delta > _MOST_DELTA):
        limits = f"an ε above {_MOST_EPSILON:g} or a δ above {_MOST_DELTA:g}"
        yield SAMPLES, f"{name} has {limits}, and so too little noise to hide a sample in place of the minimum count"


def _masks(summation: Summation) -> bool:
    """Whether its client half is our protocol's. With half the sites or fewer, the server could get both secrets."""
    same = all(getattr(type(summation), name) is getattr(MaskedSum, name) for name in _MASKING)
    return isinstance(summation, MaskedSum) and same and summation.threshold > 0.5


def check_sizes(sites: Iterable[Site], plan: Plan) -> None:
    """Refuse clients whose every reply would describe a few samples."""
    if plan.policy is None:
        return
    if plan.pooled:
        plan.policy.refuse_unless_allowed("trainer.pooled would put all samples in one place", *PERMISSIONS)
    small = [f"{s.name} has {s.samples}" for s in sites if s.train is not None and s.samples < plan.policy.fewest]
    if small and not plan.private:
        plan.policy.refuse_unless_allowed(
            f"A client needs {plan.policy.minimum} training samples to take part, since its replies would give fewer "
            f"away, and {listing(small)}. Add data, or have fewer clients",
            SAMPLES,
        )


def check_company(training_sites: int, plan: Plan) -> None:
    if plan.policy is not None and training_sites == 1:
        reason = "Only one site has training data, so no secure sum can hide its replies from the server"
        plan.policy.refuse_unless_allowed(reason, SINGLE_REPLIES)


def protection(callbacks: list[Callback]) -> list[str]:
    """The names of what holds under these callbacks."""
    summation, counts = find_summation(callbacks), isinstance(find_guard(callbacks), MinimumCount)
    held = {SECURE_SUM: summation and _masks(summation), MINIMUM_COUNT: counts, NOISE: find_privacy(callbacks)}
    return [name for name in held if held[name]]
