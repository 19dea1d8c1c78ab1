"""Callbacks that between them use every extension point, for runs in one process, across ranks and on real sites."""

import re
from pathlib import Path

import torch

import fedcv


def from_the_guide(name):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"class {name}(" in block]
    exec(code, scope := {"__name__": "guide"})
    return scope[name]


class Personal(fedcv.Callback):
    """Each client also trains a model of its own, drawn towards the global one, and reports its size in a sum."""

    saved, single_replies = ("total",), ()

    def setup(self, model):
        self.total = 0.0

    def on_eligibility(self, server):
        server.exclude([server.round % len(server.samples)])

    def on_sample(self, server):
        server.set_local_work(server.sampled[0], steps=1)

    def on_train_end(self, client):
        def pull(parameters, gradients):
            for name, gradient in gradients.items():
                gradient += parameters[name] - client.global_weights[name]

        client.state["personal"] = client.train_copy(client.state["personal"] or client.start_weights, 1, pull)

    def on_round_end(self, server):
        like = {"size": {"sum": torch.zeros(())}}
        server.exchange("sizes", like, send=lambda client_id: {"factor": {"value": torch.tensor(client_id + 1)}})
        self.total += server.sum("size")["sum"].item()
        server.put({"head.bias": server.weights["head.bias"] + 1e-4 * self.total})

    def on_request(self, client):
        if client.exchange == "sizes":
            size = sum(
                (tensor.float().norm() for _, tensor in sorted(client.state["personal"].items())), torch.zeros(())
            )
            client.send("size", {"sum": client.received["factor"]["value"] * size}, exact=True)
            client.log("size", size)


class Negated(fedcv.Codec):
    """Every float travels with its sign turned, and every message with one more byte."""

    def encode_request(self, server, exchange, site_id, message):
        self._turn(message)
        message["stamp"] = {"byte": torch.zeros(1, dtype=torch.uint8)}

    def decode_request(self, client, message):
        del message["stamp"]
        self._turn(message)

    def encode_reply(self, client, reply):
        self._turn(reply)

    def decode_reply(self, server, exchange, site_id, reply):
        self._turn(reply)

    def _turn(self, message):
        for kind, tensors in message.items():
            message[kind] = {name: -t if t.is_floating_point() else t for name, t in tensors.items()}


def every_extension():
    return [from_the_guide(name)() for name in ("Median", "SAM", "HighestLoss")] + [Personal(), Negated()]


PHASES = [fedcv.Phase("train", 2), fedcv.Phase("sums", 1, train=False), fedcv.Phase("more", 1)]
