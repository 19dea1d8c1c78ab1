"""A program that follows the docs of fedcv 0.1.0. Run as a script with that release, it prints what to expect."""

import json

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcv


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.head = nn.Linear(4, 2)

    def embed(self, batch):
        return self.stem(batch[0]), batch[1]

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.head(self.stem(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.samples = TensorDataset(torch.randn(60, 3), torch.arange(60) % 2)

    def train_dataloader(self):
        return DataLoader(self.samples, batch_size=4, shuffle=True)


class Everything(fedcv.Callback):
    saved = ("pull",)
    order = -5

    def setup(self, model):
        self.pull = torch.ones(())

    def on_round_start(self, server):
        self.norms = []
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
        self.norms.append(reply["norm"]["value"])
        reply["update"]["stem.0.weight"] = reply["update"]["stem.0.weight"].clamp(-0.01, 0.01)
        server.weigh(1 + client_id + torch.rand(()).item())

    def on_server_update(self, server, update):
        self.pull = self.pull * 0.9 + torch.stack(self.norms).mean() + server.mean("norm")["value"]
        update["head.bias"] *= 2

    def on_round_end(self, server):
        for _, reply in server.exchange("scales", {"scale": {"value": server.weights["stem.1.weight"]}}):
            server.put({"stem.1.bias": server.weights["stem.1.bias"] + 0.01 * reply["scale"]["value"]})

    def on_request(self, client):
        client.send("scale", {"value": fedcv.model_tensors(client.model)["stem.1.weight"]})


def train():
    torch.manual_seed(0)
    options = {"rounds": 3, "participation": 0.8, "wire": "fp32", "lr_schedule": "cosine", "accumulate_grad_batches": 2}
    options |= {"partitioner": fedcv.IID(5), "seed": 0, "accelerator": "cpu", "enable_progress_bar": False}
    model, data = Classifier(), Data()
    traffic = fedcv.Trainer(callbacks=[Everything()], **options).fit(model, data)["bytes_by_kind"]
    weights = {name: tensor.flatten().tolist() for name, tensor in model.state_dict().items()}
    return weights, {kind: traffic[kind] for kind in ("down/pull", "up/norm", "up/scale", "up/update")}


if __name__ == "__main__":
    print(json.dumps(train()))
