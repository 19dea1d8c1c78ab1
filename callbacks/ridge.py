"""Ridge regression on fixed features, from sums over clients."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.discriminant import Discriminant
from callbacks.support import (
    MARGIN_BINS,
    SHARPNESSES,
    PrivateHead,
    answer_privately,
    answer_ridge,
    next_directions,
    orthonormal,
    residual_of,
    solve_in,
    solving_round,
    standardisation,
)
from fedcv import Callback, Client, Server, Stage, Tensors, limits
from fedcv.data.matrices import symmetric
from fedcv.errors import require, require_choice, require_positive
from fedcv.privacy import find_privacy
from fedcv.video import ActionClient, ReIDClient

_PENALTIES = (0.03, 0.2, 1.5, 10.0)
_USUAL_PENALTY, _USUAL_SHARPNESS = 0.1, 10.0
_SHARES = (0.4, 0.6, 0.8, 1.0)


class _ClientLostError(Exception):
    """The sums so far hold a client that no longer answers."""


class Ridge(Callback):
    """Solves (ΦᵀΦ + λI) W = ΦᵀY for the features Φ [N, D] of all clients' clips, and one-hot Y, both centred.

    The result is that of pooled data, whatever the partition. The first round standardises the latents, and solves
    without a fifth of the clips. On those it chooses λ, and the factor that turns outputs into logits. Then it solves
    with all. Each later round takes one more step, and if some clips have no label, adds those that it is surest of
    under their predicted labels: 40, 60, 80 and then 100% of each class.

    A run that starts from a stored model keeps that one's standardisation, and pulls W to its weights W₀, not to zero:
    it solves (ΦᵀΦ + λI) W = ΦᵀY + λW₀. What the new clips say nothing about stays as it was.

    For re-identification it runs ``Discriminant``, which is this regression on identities, but for the weights.
    Under differential privacy it finds the head with ``PrivateHead``, and uses only the labelled clips for it.

    Args:
        solver: With gradients, clients multiply directions [D, classes] by their own ΦᵀΦ, for block conjugate
            gradients. With direct, they send that matrix, which is exact at once, and smaller if classes are many.
        penalty: λ, where features have a length near 1; for re-identification, the shrinkage. By default it is chosen.
        steps: How many steps of conjugate gradients follow each change of the problem.
        private_steps: How many gradient steps share the budget, under differential privacy.
    """

    saved = ("clients", "chosen", "problem", "shares_added")
    fixed = ("solver",)
    single_replies = ("budget",)  # under differential privacy
    means = ()
    order = Stage.FINAL_MODEL

    def __init__(
        self,
        solver: Literal["gradients", "direct"] = "gradients",
        penalty: float | None = None,
        steps: int = 5,
        private_steps: int = 12,
    ) -> None:
        require_choice("Ridge", "solver", solver, ("gradients", "direct"))
        require_positive("Ridge", penalty=penalty, steps=steps, private_steps=private_steps)
        self.solver, self.penalty, self.steps, self.private_steps = solver, penalty, steps, private_steps

    def setup(self, model: LightningModule) -> None:
        fixed = isinstance(model, ActionClient | ReIDClient) and model.hparams["backbone"] == "fixed"
        require(fixed, "Ridge needs a model for clips with the backbone fixed: use --config method/ridge after one.")
        self._discriminant = None
        if isinstance(model, ReIDClient):
            self._discriminant = Discriminant(*[self.penalty] if self.penalty else [])
            self._discriminant.setup(model)
            return
        assert isinstance(model, ActionClient)
        self._classes, self._width, self._data = model.num_classes, model.embedding_dim, model.description
        if self.solver == "direct":
            limits.SCATTER_WIDTH.check(
                "Ridge's solver direct (use gradients, or fewer model.random_features)", self._width
            )
        self.clients: list[int] = []
        """Those that have their features, and are in the sums."""
        self.chosen: dict[str, float] = {}
        self.shares_added = 0
        self.problem: Tensors = {"least_margins": torch.full((self._classes,), MARGIN_BINS)}
        """The means of Φ and Y, the targets ΦᵀY, the directions so far with their products, and the weights W."""

    def covered(self, unit: str) -> tuple[str, ...]:
        return ()

    def state_dict(self) -> dict[str, Any]:
        return Callback.state_dict(self._discriminant or self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        Callback.load_state_dict(self._discriminant or self, state)

    def on_request(self, client: Client) -> None:
        if (privacy := find_privacy(client.callbacks)) and not self._discriminant:
            answer_privately(client, privacy)
            return
        with torch.no_grad():
            (self._discriminant.on_request if self._discriminant else answer_ridge)(client)

    def on_round_end(self, server: Server) -> None:
        privacy = find_privacy(server.callbacks)
        if self._discriminant:
            require(not privacy, "Ridge has no private form for re-identification, where it sends each person's mean.")
            return self._discriminant.on_round_end(server)
        if not solving_round(server, self, goes_on=True):
            return None
        if privacy:
            return PrivateHead(server, privacy, self.problem).advance(self.private_steps)
        self._stale = self._enrol(server)
        while True:
            with suppress(_ClientLostError):
                self._advance(server)
                break
        weights, sharpness = self.problem["weights"], self.chosen["sharpness"]
        server.put({"head.weight": sharpness * weights.T, "head.bias": sharpness * self._offsets(weights)})
        for name, value in self.chosen.items():
            server.log(f"ridge/{name}", value)
        return None

    def _enrol(self, server: Server) -> bool:
        """Have the clients that are not in the sums encode their clips, and say whether any did."""
        if not self.chosen:
            limits.HELD_FEATURES.check(
                "model.random_features, times a client's clips", self._width * max(server.samples.values())
            )
        if not self.chosen and server.plan.inherits:
            # A regression's outputs add up to 1, so its biases add up to its sharpness. A private head's add up to 0.
            sharpness = float(server.weights["head.bias"].sum())
            if sharpness > float(SHARPNESSES[0]) / 2:
                self.problem["prior"] = server.weights["head.weight"].T.double() / sharpness
        elif not self.chosen:
            dimensions, same_unit = self._data["latent_shape"][1], self._data["encoder"]["encoder"]
            mean, gain = standardisation(
                server, "ridge moments", dimensions, bool(same_unit) and "parts" not in self._data
            )
            server.put({"backbone.mean": mean, "backbone.gain": gain})
        given = {name: server.weights[f"backbone.{name}"] for name in ("mean", "gain")}
        new = server.exchange("ridge encode", {}, server.samples.keys() - self.clients, {"ridge": given}, exact=True)
        before, self.clients = len(self.clients), sorted([*self.clients, *(client_id for client_id, _ in new)])
        return len(self.clients) > before

    def _advance(self, server: Server) -> None:
        """This round's work. If a client is lost, it starts again without that client."""
        if not self.chosen:
            self._choose(server)
        before = server.plan.locate(server.round)[1]
        shares = len(_SHARES) if before + 1 == server.phase.rounds else min(before, len(_SHARES))
        shares *= bool(self._data.get("unlabelled"))
        if self._stale:
            self._solve(server)
        elif self.shares_added >= shares and self.solver == "gradients":
            self._step(server)
        while self.shares_added < shares:
            self._guess(server, _SHARES[self.shares_added])
            self._solve(server)
            self.shares_added += 1

    def _choose(self, server: Server) -> None:
        """The penalty and sharpness with the least cross-entropy on held-out clips.

        The labels are smoothed by one clip's worth, so that a few clips, all right, do not make it certain.
        """
        chosen = {"penalty": self.penalty or _USUAL_PENALTY, "sharpness": _USUAL_SHARPNESS}
        if solution := self._solve(server, hold_out=True):
            penalties = [self.penalty] if self.penalty else _PENALTIES
            weights = torch.stack([solution(penalty) for penalty in penalties]).to(server.plan.wire)
            like = {"losses": torch.empty(2, len(penalties), len(SHARPNESSES)), "count": torch.tensor(0)}
            total = self._sum(
                server, "losses", "held_out", like, weights=weights, offsets=self._offsets(weights).float()
            )
            if count := int(total["count"]):
                losses = total["losses"][0] + total["losses"][1] / count
                best, factor = divmod(int(losses.argmin()), len(SHARPNESSES))
                chosen = {"penalty": penalties[best], "sharpness": float(SHARPNESSES[factor])}
                self.problem["weights"] = solution(penalties[best])
        self.chosen, self._stale = chosen, True

    def _guess(self, server: Server, share: float) -> None:
        """Find for each class the margin that this share of its predicted clips reach."""
        weights = self.problem["weights"].to(server.plan.wire)
        like = {"counts": torch.empty(self._classes, MARGIN_BINS, dtype=torch.int32)}
        counts = self._sum(server, "guess", "margins", like, weights=weights, offsets=self._offsets(weights).float())
        reaching = counts["counts"].flip(1).cumsum(1).flip(1)
        self.problem["least_margins"] = (reaching >= share * reaching[:, :1].double()).sum(1) - 1

    def _solve(self, server: Server, hold_out: bool = False) -> Callable[[float], Tensor] | None:
        """Set the problem up anew, and solve it from the last weights. The result gives W for any penalty."""
        problem, width = self.problem, self._width
        like = {
            "sums": torch.empty(self._classes, width, dtype=torch.float64),
            "counts": torch.zeros(self._classes).long(),
        }
        rows = {"hold_out": torch.tensor(hold_out), "least_margins": problem["least_margins"]}
        total = self._sum(server, "targets", "class_sums", like, **rows)
        if not (count := int(total["counts"].sum())):
            require(hold_out, "Ridge: no client that still answers has a labelled clip.")
            return None
        problem["mean"], problem["shares"] = total["sums"].sum(0) / count, total["counts"].double() / count
        problem["targets"] = total["sums"].T - problem["mean"][:, None] * total["counts"]
        if "prior" in problem and not hold_out:  # it may have seen the clips that are held out
            problem["targets"] += self._penalty * problem["prior"]
        if self.solver == "direct":
            half = {"upper": torch.empty(width * (width + 1) // 2, dtype=torch.float64)}
            gram = symmetric(self._sum(server, "gram", "gram", half, mean=problem["mean"].float())["upper"], width)

            def solution(penalty: float) -> Tensor:
                return torch.linalg.solve(gram.diagonal_scatter(gram.diagonal() + penalty), problem["targets"])

            problem["weights"] = solution(self._penalty)
        else:
            solution, start = self._best_so_far, problem.get("weights", problem["targets"])
            problem["basis"] = problem["products"] = problem["targets"][:, :0]
            self._step(server, orthonormal(start, 1e-6 * float(start.norm())))
            for _ in range(self.steps - 1):
                self._step(server)
        self._stale = False
        return solution

    def _step(self, server: Server, directions: Tensor | None = None) -> None:
        problem = self.problem
        if directions is None:
            directions = next_directions(problem["basis"], problem["products"], problem["targets"], self._penalty)
        if directions.shape[1]:
            sent = directions.to(server.plan.wire)
            offsets, like = (problem["mean"] @ sent.double()).float(), {"products": directions}
            products = self._sum(server, "products", "products", like, directions=sent, offsets=offsets)["products"]
            problem["basis"] = torch.cat([problem["basis"], sent.double()], 1)
            problem["products"] = torch.cat([problem["products"], products], 1)
        problem["weights"] = self._best_so_far(self._penalty)
        left = residual_of(problem["basis"], problem["products"], problem["targets"], self._penalty)
        server.log("ridge/residual", float(left.norm() / problem["targets"].norm().clamp(min=1e-30)))

    def _best_so_far(self, penalty: float) -> Tensor:
        problem = self.problem
        return problem["basis"] @ solve_in(problem["basis"], problem["products"], problem["targets"], penalty)

    @property
    def _penalty(self) -> float:
        return self.chosen.get("penalty") or self.penalty or _USUAL_PENALTY

    def _offsets(self, weights: Tensor) -> Tensor:
        return self.problem["shares"] - self.problem["mean"] @ weights.double()

    def _sum(self, server: Server, question: str, kind: str, like: Tensors, **given: Tensor) -> Tensors:
        """Ask the enrolled clients. One that does not answer leaves them, until it is enrolled again."""
        replies = server.exchange(f"ridge {question}", {kind: like}, self.clients, {"ridge": given}, exact=True)
        asked, self.clients = self.clients, [client_id for client_id, _ in replies]
        require(self.clients, f"No client has answered the exchange ridge {question}.")
        if asked != self.clients:
            self._stale = True
            raise _ClientLostError
        return server.sum(kind)
