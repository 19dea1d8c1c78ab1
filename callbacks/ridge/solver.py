"""The server's side of ridge regression."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.discriminant import Discriminant
from callbacks.ridge import groups, private
from callbacks.ridge.prior import read_prior, stand_ins
from callbacks.ridge.queries import (
    MARGIN_BINS,
    PENALTIES,
    SHARPNESSES,
    ClassSums,
    Encode,
    Gram,
    HeldOutFamiliarity,
    HeldOutLosses,
    LatentMoments,
    Margins,
    Products,
)
from fedcv import Callback, Server, Solver, Tensors, limits
from fedcv.data.policy import MINIMUM
from fedcv.errors import listing, require, require_choice, require_positive
from fedcv.stats.least_squares import ConjugateGradients, solve_directly
from fedcv.stats.moments import standardisation
from fedcv.video import ActionClient, ReIDClient
from fedcv.video.models.unknown import FEWEST, threshold_from

_USUAL_PENALTY, _USUAL_SHARPNESS = 0.1, 10.0
_SHARES = (0.4, 0.6, 0.8, 1.0)


class Ridge(Solver):
    """Solves (ΦᵀΦ + λI) W = ΦᵀY for the features Φ [N, D] of all clients' clips, and one-hot Y, both centred.

    The result is that of pooled data, whatever the partition. The first round standardises the latents, and solves
    without a fifth of the clips. On those it chooses λ, and the factor that turns outputs into logits. Then it solves
    with all. Each later round takes one more step, and if some clips have no label, adds those that it is surest of
    under their predicted labels: 40, 60, 80 and then 100% of each class.

    If the encoder gives groups of features, the first round begins by weighing them, on one camera at a time.

    A run that starts from a stored model keeps that one's standardisation, and pulls W to its weights W₀, not to zero:
    it solves (ΦᵀΦ + λI) W = ΦᵀY + λW₀. What the new clips say nothing about stays as it was. The model holds each
    class's mean features, which stand in for those of its clips that a later run lacks.

    For re-identification it runs ``Discriminant``, which is this regression on identities, but for the weights.
    Under differential privacy it takes noisy gradient steps on the same features, and uses only the labelled clips.

    Args:
        solver: With gradients, clients multiply directions [D, classes] by their own ΦᵀΦ, for block conjugate
            gradients. With direct, they send that matrix, which is exact at once, and smaller if classes are many.
        penalty: λ, where features have a length near 1; for re-identification, the shrinkage. By default it is chosen.
        steps: How many steps of conjugate gradients follow each change of the problem.
        private_steps: How many gradient steps share the budget, under differential privacy.
        unknown: Have an action model answer unknown for a clip that is far from all classes. The threshold comes from
            the held-out fifth, so a private model has none.
    """

    saved = ("clients", "chosen", "problem", "shares_added")
    fixed = ("solver",)
    queries = (
        *(LatentMoments, Encode, ClassSums, Gram, Products, HeldOutLosses, HeldOutFamiliarity, Margins),
        *(*groups.QUERIES, *private.QUERIES, *Discriminant.queries),
    )
    warm_starts = True

    def __init__(
        self,
        solver: Literal["gradients", "direct"] = "gradients",
        penalty: float | None = None,
        steps: int = 5,
        private_steps: int = 12,
        unknown: bool = False,
    ) -> None:
        require_choice("Ridge", "solver", solver, ("gradients", "direct"))
        require_positive("Ridge", penalty=penalty, steps=steps, private_steps=private_steps)
        self.solver, self.penalty, self.steps, self.private_steps = solver, penalty, steps, private_steps
        self.unknown = unknown

    def setup(self, model: LightningModule) -> None:
        fixed = isinstance(model, ActionClient | ReIDClient) and model.hparams["backbone"] == "fixed"
        require(fixed, "Ridge needs a model for clips with the backbone fixed: use --config method/ridge after one.")
        self._discriminant = None
        if isinstance(model, ReIDClient):
            self._discriminant = Discriminant(self.penalty) if self.penalty else Discriminant()
            self._discriminant.setup(model)
            return
        assert isinstance(model, ActionClient)
        self._classes, self._width, self._data = model.num_classes, model.embedding_dim, model.description
        if self.solver == "direct":
            limits.SCATTER_WIDTH.check(
                "Ridge's solver direct (use gradients, or fewer model.random_features)", self._width
            )
        self.problem: Tensors = {}
        """The means of Φ and Y, the targets ΦᵀY, the directions so far with their products, W, and any prior."""
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.chosen: dict[str, float] = {}
        self.shares_added = 0
        self.problem = {name: tensor for name, tensor in self.problem.items() if name.startswith("prior")}
        self.problem["least_margins"] = torch.full((self._classes,), MARGIN_BINS)

    def state_dict(self) -> dict[str, Any]:
        return Callback.state_dict(self._discriminant or self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        Callback.load_state_dict(self._discriminant or self, state)

    def on_round_end(self, server: Server) -> None:
        if self._discriminant:
            require(
                not server.plan.private, "Ridge has no private form for re-identification, where it sums each person."
            )
        Solver.on_round_end(self._discriminant or self, server)

    def due(self, server: Server) -> bool:
        return True

    def solve(self, server: Server) -> None:
        if server.plan.private:
            private.PrivateHead(server, self.problem).advance(self.private_steps)
            return
        before = server.plan.locate(server.round)[1]
        shares = len(_SHARES) if before + 1 == server.phase.rounds else min(before, len(_SHARES))
        shares *= bool(self._data.get("unlabelled"))
        if not self.chosen:
            self._encode(server)
            self._choose(server)
            self._regress(server)
        elif self.shares_added >= shares and self.solver == "gradients":
            self._descend(server, 1)
        for share in _SHARES[self.shares_added : shares]:
            self._guess(server, share)
            self._regress(server)
            self.shares_added += 1
        weights, sharpness = self.problem["weights"], self.chosen["sharpness"]
        server.put({"head.weight": sharpness * weights.T, "head.bias": sharpness * self._offsets(weights)})
        for name, value in self.chosen.items():
            server.log(f"ridge/{name}", value)

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        if not self._discriminant and "class_counts" in self.problem:
            weights |= dict(zip(ActionClient.CLASS_MEANS, self._class_means(), strict=True))
            if "unknown_below" in self.chosen and not server.plan.trains:
                rule = [self.chosen[name] for name in ("unknown_below", "unknown_step", "sharpness")]
                weights[ActionClient.UNKNOWN_RULE] = torch.tensor(rule)

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        if self._discriminant or "shares" not in self.problem:
            return
        if self.unknown and "unknown_below" not in self.chosen and not (server.plan.private or server.plan.trains):
            summary["remarks"]["never unknown"] = f"a threshold needs {FEWEST} held-out clips, so add more clips"
        if server.plan.policy is None:
            return
        if rare := [
            name for name, share in zip(self._data["classes"], self.problem["shares"], strict=True) if not share
        ]:
            summary["remarks"]["not learnt"] = f"{listing(rare)}, with fewer clips than the sites' minimum count"

    def _encode(self, server: Server) -> None:
        """Standardise the latents, and have the clients encode their clips."""
        limits.HELD_FEATURES.check(
            "model.random_features, times a client's clips", self._width * max(server.samples.values())
        )
        if not server.plan.inherits:
            same_unit = bool(self._data["encoder"]["encoder"]) and "parts" not in self._data
            moments = server.ask(LatentMoments(self._data["latent_shape"][1]))
            mean, gain = standardisation(moments, same_unit)
            server.put({"backbone.mean": mean, "backbone.gain": gain})
        elif "prior" not in self.problem:
            self.problem |= read_prior(server)
        mean, gain = server.weights["backbone.mean"], server.weights["backbone.gain"]
        factors = server.weights.get("backbone.factors")
        if factors is None or server.plan.inherits:
            server.ask(Encode(mean, gain, factors))
        else:
            server.ask(Encode(mean, gain, torch.ones_like(factors)))
            groups.weigh_groups(server)

    def _choose(self, server: Server) -> None:
        """The penalty and sharpness with the least cross-entropy on held-out clips.

        The labels are smoothed by one clip's worth, so that a few clips, all right, do not make it certain.
        """
        chosen = {"penalty": self.penalty or _USUAL_PENALTY, "sharpness": _USUAL_SHARPNESS}
        solution = self._regress(server, hold_out=True)
        lacks_old_clips = self.problem.pop("lacks_old_clips", None)
        if solution and lacks_old_clips:  # then the held-out ones say nothing of old classes
            chosen["sharpness"] = float(self.problem["prior_sharpness"])
            if self.unknown and "prior_rule" in self.problem:
                chosen["unknown_below"], chosen["unknown_step"], _ = self.problem["prior_rule"].tolist()
        elif solution:
            penalties = [self.penalty] if self.penalty else PENALTIES
            weights = torch.stack([solution(penalty) for penalty in penalties]).to(server.plan.wire)
            held = server.ask(HeldOutLosses(weights, self._offsets(weights).float()))
            if held["count"]:
                losses = held["losses"][0] + held["losses"][1] / held["count"]
                best, factor = divmod(int(losses.argmin()), len(SHARPNESSES))
                chosen = {"penalty": penalties[best], "sharpness": float(SHARPNESSES[factor])}
                self.problem["weights"] = solution(penalties[best])
                chosen |= self._threshold(server, weights[best]) if self.unknown else {}
        factors = server.weights.get("backbone.factors", ())
        self.chosen = chosen | {f"group_{number}": float(factor) ** 2 for number, factor in enumerate(factors, 1)}

    def _threshold(self, server: Server, weights: Tensor) -> dict[str, float]:
        """For unknown clips, from how familiar the held-out ones are to a solution without them."""
        means = self._class_means()[0].to(server.plan.wire)
        query = HeldOutFamiliarity(weights, self._offsets(weights).float(), means)
        count, *sums = server.ask(query)["moments"].tolist()
        if round(count) < FEWEST:
            return {}
        mean, square, second = (total / count for total in sums)
        below, step = threshold_from(mean, max(0, square - mean**2) ** 0.5, second)
        return {"unknown_below": below, "unknown_step": step}

    def _class_means(self) -> tuple[Tensor, Tensor]:
        """The means [K, D] and counts [K]. They get passed on, so a class of a few clips keeps the prior's, or zero."""
        problem, zero = self.problem, torch.zeros(())
        enough = problem["class_counts"] >= MINIMUM
        means = problem["class_means"].where(enough[:, None], problem.get("prior_means", zero))
        return means.float(), problem["class_counts"].where(enough, problem.get("prior_counts", zero)).float()

    def _guess(self, server: Server, share: float) -> None:
        """Find for each class the margin that this share of its predicted clips reach."""
        weights = self.problem["weights"].to(server.plan.wire)
        reaching = server.ask(Margins(weights, self._offsets(weights).float()))["reaching"].double()
        self.problem["least_margins"] = (reaching >= share * reaching[:, :1]).sum(1) - 1

    def _regress(self, server: Server, hold_out: bool = False) -> Callable[[float], Tensor] | None:
        """Set the problem up anew, and solve it from the last weights. The result gives W for any penalty."""
        problem, classes = self.problem, server.ask(ClassSums(hold_out, self.problem["least_margins"]))
        sums, counts = classes["sums"].double(), classes["counts"].double()
        if not counts.any():
            require(hold_out, f"Ridge: no class has {'enough labelled clips' if server.plan.policy else 'a label'}.")
            return None
        points, weights, aims = sums[:0], counts[:0], counts.diag()[:0]
        if "prior_means" in problem:
            points, weights, aims = stand_ins(problem, sums, counts)
            if hold_out:  # the stored model may have seen the clips that are held out, so it has no say in this one
                problem["lacks_old_clips"], weights = (weights > counts).any(), 0 * weights
        whole = counts.sum() + weights.sum()
        problem["mean"], problem["shares"] = (sums.sum(0) + weights @ points) / whole, (counts + weights @ aims) / whole
        centred = points - problem["mean"]
        problem["targets"] = sums.T - problem["mean"][:, None] * counts + centred.T @ (weights[:, None] * aims)
        problem["stand_ins"], problem["stand_in_weights"] = points, weights
        if "prior" in problem and not hold_out:
            problem["targets"] += self._penalty * problem["prior"]
        if len(points):
            sums, counts = sums + weights[:, None] * points, counts + weights
        problem["class_means"], problem["class_counts"] = sums / counts.clamp(min=1)[:, None], counts
        if self.solver == "gradients":
            return self._descend(server, self.steps - 1, anew=True).solution
        gram = server.ask(Gram(problem["mean"].float()))["gram"].double() + centred.T @ (weights[:, None] * centred)
        problem["weights"] = solve_directly(gram, problem["targets"], self._penalty)
        return partial(solve_directly, gram, problem["targets"])

    def _descend(self, server: Server, steps: int, anew: bool = False) -> ConjugateGradients:
        problem = self.problem

        def multiply(directions: Tensor) -> tuple[Tensor, Tensor]:
            sent = directions.to(server.plan.wire)
            offsets = problem["mean"] @ sent.double()
            products = server.ask(Products(sent, offsets.float()))["products"].double()
            points, weights = problem["stand_ins"], problem["stand_in_weights"]
            return sent, products + points.T @ (weights[:, None] * (points @ sent.double() - offsets))

        if anew:
            descent = ConjugateGradients(problem["targets"])
            descent.start(multiply, problem.get("weights", problem["targets"]))
        else:
            descent = ConjugateGradients(problem["targets"], problem["basis"], problem["products"])
        for _ in range(steps):
            descent.step(multiply, self._penalty)
        problem |= {"basis": descent.basis, "products": descent.products, "weights": descent.solution(self._penalty)}
        left = descent.residual(self._penalty).norm() / problem["targets"].norm().clamp(min=1e-30)
        server.log("ridge/residual", float(left))
        return descent

    @property
    def _penalty(self) -> float:
        return self.chosen.get("penalty") or self.penalty or _USUAL_PENALTY

    def _offsets(self, weights: Tensor) -> Tensor:
        return self.problem["shares"] - self.problem["mean"] @ weights.double()
