"""Shorter rounds for small data sets."""

from fedcv import Callback, Server
from fedcv.errors import require_positive


class FewerSteps(Callback):
    """Scales trainer.local_steps down for a small data set, on which a pretrained network would soon overfit.

    With N training samples of C classes in all, each client takes the share min(1, N / samples, C / classes) of the
    steps, and at least one. A phase that counts its work in epochs is left as it is.

    Args:
        samples: How many samples the full number of steps is meant for.
        classes: How many classes, or identities, it is meant for.
    """

    single_replies = ()
    any_device = True

    def __init__(self, samples: int = 8000, classes: int = 500) -> None:
        require_positive("FewerSteps", samples=samples, classes=classes)
        self.samples, self.classes = samples, classes

    def on_round_start(self, server: Server) -> None:
        classes = getattr(server.model, "num_classes", self.classes)
        share = min(sum(server.samples.values()) / self.samples, classes / self.classes)
        if server.phase.local_steps and share < 1:
            for client_id in server.samples:
                server.set_local_work(client_id, steps=max(1, round(share * server.phase.local_steps)))
