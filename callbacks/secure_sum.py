"""Secure aggregation (Bonawitz et al., CCS 2017)."""

from typing import Any

from fedcv import Aggregator, Callback, Codec, Server
from fedcv.errors import listing, require
from fedcv.privacy import MaskedSum

_OWN_KINDS = ("secure_sum", "budget")


class SecureSum(MaskedSum):
    """The server learns the totals of the replies, and no single one. Callbacks that need only totals run unchanged.

    Each pair of clients agrees on a key, and adds opposite masks from it, which cancel in the total. Each client adds a
    mask of its own too, and shares both secrets among the sites. The server may recover one of the two for each
    client, and so completes the sum if some drop out. Every sum takes three more exchanges, with new keys.
    This is the variant for an honest but curious server: clients do not compare their lists of survivors.

    A query has pairwise masks alone, from keys that take two exchanges a round. If a reply is missing, the masks never
    cancel, nothing is revealed, and the query is asked again without that client.

    Both protocols count sites, and in a simulation each client is a site. Keys are agreed by X25519. Real sites sign
    them, with the names of the run, the round and the client. Of the training logs, only the loss is kept, and test
    scores travel for each site. A module that unfreezes parameters as it trains is refused.

    Args:
        threshold: The share of the sites asked that must stay to the end, at least two. With fewer, the round fails.
        reveal: The kinds that travel unmasked, for callbacks that read them from each client. The default is which
            views a client has, and how many of its clips have a label.
        narrow: The kinds that travel in 32 bits a value. Others take 128, and lose nothing of FP32's precision.
        narrow_limit: The size that a value of those kinds must stay below. They are rounded to 2⁻³⁰ of it. A larger
            one is an error, and never wraps around.
    """

    def __init__(
        self,
        threshold: float = 2 / 3,
        reveal: tuple[str, ...] = ("views", "labelled"),
        narrow: tuple[str, ...] = ("update", "control"),
        narrow_limit: float = 32.0,
    ) -> None:
        # With half or fewer, the server could get one secret of a client from one half, and the other from the rest.
        require(0.5 < threshold <= 1, f"SecureSum: threshold must be above 0.5 and at most 1, not {threshold}.")
        require(0 < narrow_limit < 2**62, f"SecureSum: narrow_limit must be above 0 and finite, not {narrow_limit}.")
        require("update" not in reveal, "SecureSum: to reveal update would leave nothing secure.")
        self.threshold, self.reveal, self.narrow, self.narrow_limit = threshold, reveal, narrow, narrow_limit
        self.revealed = {*reveal, *_OWN_KINDS}

    def conflict(self, other: Callback) -> str | None:
        name = type(other).__name__
        if isinstance(other, Codec):
            return "masked values must travel exactly, and a codec decodes each client's own"
        if other.single_replies is None and type(other).on_reply is not Callback.on_reply:
            return f"{name} reads single replies in on_reply, and does not list their kinds in single_replies"
        hidden = [kind for kind in other.single_replies or () if kind not in self.revealed]
        if hidden and isinstance(other, Aggregator):
            return f"{name} needs each client's own {hidden[0]}, and a secure sum shows only their total"
        if hidden:
            return f"{name} reads each client's own {listing(hidden)}. List that in reveal, if it may be seen"
        return None

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        seen = [kind for kind in self.reveal if f"up/{kind}" in summary["bytes_by_kind"]]
        seen += ["scores"] * bool(summary["metrics"])
        but = f", but for each site's {listing(seen)}" if seen else ""
        summary["remarks"]["secure sum"] = (
            f"the server saw only totals over {self.threshold:.0%} of the sites asked or more{but}"
        )
