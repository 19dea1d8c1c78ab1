"""Per-camera standardisation of frozen latents, which a new camera fits without labels."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Callback, Client, Server, Stage, Tensors
from fedcv.errors import require
from fedcv.stats.moments import Moments
from fedcv.video import ActionClient, ReIDClient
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
    """

    saved = ("norms", "joint", "joint_samples")
    provides = ("camera calibration",)
    queries = (CameraMoments,)
    any_device = True
    order = Stage.LOCAL_TENSORS - 5  # other callbacks must know what stays local, and must see the fitted model

    def setup(self, model: LightningModule) -> None:
        require(
            isinstance(getattr(model, "camera_norm", None), CameraNorm),
            "Calibrate needs a model with a camera_norm: set data.calibration to test, others or none.",
        )
        self.norms: dict[int, Tensors] = {}
        self.joint: Tensors = {}
        self.joint_samples = 0

    def on_round_start(self, server: Server) -> None:
        server.withhold(_NAMES.values(), always=True)

    def on_round_end(self, server: Server) -> None:
        if server.plan.summed or (server.plan.policy and server.plan.policy.fewest > 1):
            return
        like = {"camera_norm": {key: server.weights[name] for key, name in _NAMES.items()}}
        for client_id, reply in server.exchange("camera_norm", like, server.samples.keys() - self.norms.keys()):
            self.norms[client_id] = reply["camera_norm"]

    def on_global_model(self, server: Server, weights: Tensors) -> None:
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
        if _norm(client).fitted:
            return
        if "camera_norm" in client.state:
            _norm(client).load_state_dict(client.state["camera_norm"])
        elif known := _inherited(client):
            _norm(client).load_state_dict(known)
        else:
            _fit(client, client.site.unlabelled or client.site.train or ())

    def on_request(self, client: Client) -> None:
        """Other callbacks' exchanges see standardised latents too, also at a client that never trains."""
        if not _norm(client).fitted:
            self.on_train_start(client)
            client.state["camera_norm"] = dict(_norm(client).state_dict())
        if client.exchange == "camera_norm":
            client.send("camera_norm", _norm(client).state_dict(), exact=True)

    def on_score_start(self, client: Client) -> None:
        if client.site.train is not None:
            self.on_train_start(client)
        elif client.site.unlabelled is not None:
            _fit(client, client.site.unlabelled)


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
