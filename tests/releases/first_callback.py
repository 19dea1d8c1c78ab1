"""A callback as users wrote them for fedcv 0.1.0. Run as a script with that release, it prints what to expect."""

import json

import torch

import fedcv
from fedcv.engine.totals import RunningMean
from fedcv.engine.weights import model_tensors
from fedcv.testing.toy import ToyData, ToyModel


class Everything(fedcv.Callback):
    saved = ("pull",)
    order = -5

    def setup(self, model):
        self.pull = torch.ones(())

    def on_round_start(self, server):
        self.norms = RunningMean()
        server.withhold(["stem.1.weight"], always=True)
        server.withhold(["head.weight"] * (server.round == 2))
        server.damp(["head.bias"], 0.5)
        server.send("pull", {"value": self.pull + 0.1 * torch.rand(())})
        server.expect("norm", {"value": torch.zeros(())})

    def on_train_start(self, client):
        client.state["visits"]["count"] = client.state["visits"].get("count", torch.zeros(())) + 1

    def loss_terms(self, client, batch):
        return {"size": 0.01 * client.embed(batch)[0].square().mean() * client.state["visits"]["count"]}

    def on_gradients(self, client):
        for name, gradient in client.gradients().items():
            gradient += client.received["pull"]["value"] * (client.parameters[name] - client.global_weights[name])

    def on_train_end(self, client):
        client.update["head.bias"] += 0.01 * torch.randn_like(client.update["head.bias"])
        client.send("norm", {"value": client.update["head.bias"].norm()})

    def on_reply(self, server, client_id, reply):
        self.norms.add(reply["norm"])
        reply["update"]["stem.0.weight"] = reply["update"]["stem.0.weight"].clamp(-0.01, 0.01)
        server.weigh(1 + client_id + torch.rand(()).item())

    def on_server_update(self, server, update):
        self.pull = self.pull * 0.9 + self.norms.result()["value"] + server.mean("norm")["value"]
        update["head.bias"] *= 2

    def on_round_end(self, server):
        for _, reply in server.exchange("scales", {"scale": {"value": server.weights["stem.1.weight"]}}):
            server.put({"stem.1.bias": server.weights["stem.1.bias"] + 0.01 * reply["scale"]["value"]})

    def on_request(self, client):
        client.send("scale", {"value": model_tensors(client.model)["stem.1.weight"]})


def train():
    options = {"rounds": 3, "participation": 0.8, "wire": "fp32", "lr_schedule": "cosine", "accumulate_grad_batches": 2}
    trainer = fedcv.Trainer(callbacks=[Everything()], seed=0, accelerator="cpu", enable_progress_bar=False, **options)
    summary = trainer.fit(model := ToyModel(), ToyData())
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("blocks")}
    return {name: tensor.flatten()[:8].tolist() for name, tensor in tensors.items()}, summary["bytes_by_kind"]


if __name__ == "__main__":
    print(json.dumps(train()))
