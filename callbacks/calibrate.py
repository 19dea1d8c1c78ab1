"""Per-camera standardisation of latents, or of a backbone's layers, which a new camera fits without labels."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Callback, Client, Server, Stage, Tensors
from fedcv.engine.plan import Plan
from fedcv.errors import require
from fedcv.stats.moments import Moments
from fedcv.video import ActionClient, ReIDClient
from fedcv.video.batch_statistics import measure_at
from fedcv.video.camera_norm import CameraNorm, from_moments, measure
from fedcv.video.data.batches import each_clip

_NAMES = {"mean": "camera_norm.mean", "scale": "camera_norm.scale"}


class CameraMoments(Moments):
    def values(self, client: Client) -> Iterator[tuple[Tensor, None]]:
        return ((latents, None) for latents, _ in each_clip(client))


class Calibrate(Callback):
    """Each site standardises its latents with the mean and deviation of its own clips.

    A client fits them once, to its training clips. The global model has those of all clips together. A site that only
    scores fits its own to its unlabelled clips, if data.calibration gives it any.

    Under a secure sum or a minimum count, a camera's own stay at its site. Otherwise the model holds them too.

    With a backbone that trains, a site's own are its BatchNorm statistics. They go with the weights, so they are
    measured anew whenever the model is scored or stored. A client that keeps those layers, as under FedBN, or a whole
    model, stays with the statistics of its training.
    """

    saved = ("norms", "joint", "joint_samples")
    provides = ("camera calibration",)
    queries = (CameraMoments,)
    any_device = True
    order = Stage.LOCAL_TENSORS - 5  # other callbacks must know what stays local, and must see the fitted model

    def setup(self, model: LightningModule) -> None:
        self._on_pixels = isinstance(model, ActionClient | ReIDClient) and model.on_pixels and model.calibrates
        require(
            self._on_pixels or isinstance(getattr(model, "camera_norm", None), CameraNorm),
            "Calibrate needs a model with a camera_norm: set data.calibration to test, others or none.",
        )
        self.norms: dict[int, Tensors] = {}
        self.joint: Tensors = {}
        self.joint_samples = 0

    def on_round_start(self, server: Server) -> None:
        if not self._on_pixels:
            server.withhold(_NAMES.values(), always=True)

    def on_round_end(self, server: Server) -> None:
        if self._on_pixels or _stays_at_site(server.plan):
            return
        like = {"camera_norm": {key: server.weights[name] for key, name in _NAMES.items()}}
        for client_id, reply in server.exchange("camera_norm", like, server.samples.keys() - self.norms.keys()):
            self.norms[client_id] = reply["camera_norm"]

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        if self._on_pixels:
            _ask_for_statistics(server, weights)
            return
        if self.joint_samples < sum(server.samples.values()):
            total = server.ask(CameraMoments(len(server.weights[_NAMES["mean"]])))
            if total.samples > self.joint_samples:
                self.joint_samples, self.joint = (
                    total.samples,
                    from_moments(total["count"], total["sum"], total["squares"]),
                )
        weights |= {name: self.joint[key] for key, name in _NAMES.items()}
        for camera, norm in getattr(server.model, "inherited_cameras", {}).items():
            weights |= {f"cameras.{camera}.{key}": tensor for key, tensor in norm.items()}
        weights |= {f"clients.{i}.{key}": tensor for i, norm in self.norms.items() for key, tensor in norm.items()}

    def on_train_start(self, client: Client) -> None:
        if self._on_pixels or _norm(client).fitted:
            return
        if "camera_norm" in client.state:
            _norm(client).load_state_dict(client.state["camera_norm"])
        elif known := _inherited(client):
            _norm(client).load_state_dict(known)
        else:
            _fit(client, client.site.unlabelled or client.site.train or ())

    def on_request(self, client: Client) -> None:
        """Other callbacks' exchanges see standardised latents too, also at a client that never trains."""
        if self._on_pixels:
            _answer_with_statistics(client)
            return
        if not _norm(client).fitted:
            self.on_train_start(client)
            client.state["camera_norm"] = dict(_norm(client).state_dict())
        if client.exchange == "camera_norm":
            client.send("camera_norm", _norm(client).state_dict(), exact=True)

    def on_score_start(self, client: Client) -> None:
        if self._on_pixels:
            _use_own_statistics(client)
        elif client.site.train is not None:
            self.on_train_start(client)
        elif client.site.unlabelled is not None:
            _fit(client, client.site.unlabelled)


def _stays_at_site(plan: Plan) -> bool:
    return plan.summed or (plan.policy is not None and plan.policy.fewest > 1)


def _ask_for_statistics(server: Server, weights: Tensors) -> None:
    model: Any = server.model
    if server.plan.pooled or any(f"backbone.{name}" in server.local for name in model.norm()):
        return
    like = {} if _stays_at_site(server.plan) else {"camera_norm": model.norm()}
    for client_id, reply in server.exchange("camera_norm", like, with_weights=True):
        weights |= {f"clients.{client_id}.{key}": tensor for key, tensor in reply.get("camera_norm", {}).items()}


def _answer_with_statistics(client: Client) -> None:
    if client.exchange == "camera_norm":
        client.state["camera_norm"] = statistics = measure_at(client)
        if not _stays_at_site(client.plan):
            client.send("camera_norm", statistics, exact=True)


def _use_own_statistics(client: Client) -> None:
    model: Any = client.model
    if "camera_norm" in client.state and (client.variant or not client.personal):
        model.set_norm(client.state["camera_norm"])
    elif client.site.train is None and client.site.unlabelled is not None:
        model.set_norm(measure_at(client))


def _norm(client: Client) -> CameraNorm:
    return client.model.camera_norm  # type: ignore[return-value]


def _inherited(client: Client) -> Tensors | None:
    """Its camera's norm in the model that the run started from."""
    model = client.model
    if not (isinstance(model, ActionClient | ReIDClient) and model.inherited_cameras):
        return None
    cameras = model.description["client_cameras"]
    return model.inherited_cameras.get(cameras[client.id]) if client.id < len(cameras) else None


def _fit(client: Client, batches: Iterable[Any]) -> None:
    _norm(client).load_state_dict(measure(batch[0] for batch in batches))
