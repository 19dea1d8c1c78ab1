"""Flower's strategies as an independent oracle. They run in this process, and no server is started."""

import math

import numpy as np
import pytest
import torch

from callbacks import FedAdagrad, FedAdam, FedAvgM, FedYogi, Krum, Median, TrimmedMean
from tests.helpers import Quadratic, Quadratics, fit

SIZES, START = [1, 7, 20], (0.1, -0.2, 0.3, 0.0)


@pytest.fixture
def flwr(monkeypatch, tmp_path):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.setenv("FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", "1")
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    import flwr.app
    import flwr.serverapp.strategy

    return flwr


class FlowersAdam(FedAdam):
    """Flower also scales the rate by √(1 − β₂^(t+1)) / (1 − β₁^(t+1)), which the paper does not."""

    def on_round_start(self, server):
        self.lr = 0.05 * math.sqrt(1 - 0.99 ** (server.round + 1)) / (1 - 0.9 ** (server.round + 1))


ADAPTIVE = {"eta": 0.05, "tau": 1e-3}
CASES = {
    "FedAvg": ([], {}),
    "FedAvgM": ([FedAvgM(0.8, 0.9)], {"server_learning_rate": 0.8, "server_momentum": 0.9}),
    "FedAdam": ([FlowersAdam()], {**ADAPTIVE, "beta_1": 0.9, "beta_2": 0.99}),
    "FedYogi": ([FedYogi(0.05)], {**ADAPTIVE, "beta_1": 0.9, "beta_2": 0.99}),
    "FedAdagrad": ([FedAdagrad(0.05)], ADAPTIVE),
}


@pytest.mark.parametrize("name", CASES)
def test_ten_rounds_match_flower(name, flwr):
    app, (callbacks, options) = flwr.app, CASES[name]
    generator = torch.Generator().manual_seed(0)
    data = Quadratics(torch.randn(3, 4, generator=generator), 0.5 + torch.rand(3, 4, generator=generator), SIZES)
    run = fit(Quadratic(START), data, rounds=10, local_steps=3, callbacks=callbacks, wire="fp32")
    ours = [run.trained(number)[0].message["weights"]["w"] for number in range(2, 11)] + [run.model.w.detach()]

    def reply(client, weights):
        """Three steps of gradient descent, in closed form."""
        target, curvature = data.targets[client].double().numpy(), data.curvatures[client].double().numpy()
        trained = target + (weights - target) * (1 - 0.1 * curvature) ** 3
        content = {
            "arrays": app.ArrayRecord({"w": app.Array(trained)}),
            "metrics": app.MetricRecord({"num-examples": SIZES[client]}),
        }
        metadata = app.Metadata(1, "", client, 0, "", "", 0.0, 60.0, "train")
        return app.Message(content=app.RecordDict(content), metadata=metadata)

    strategy = getattr(flwr.serverapp.strategy, name)(fraction_train=0.0, **options)
    arrays = app.ArrayRecord({"w": app.Array(np.array(START))})
    for number, weights in enumerate(ours, 1):
        strategy.configure_train(number, arrays, app.ConfigRecord(), None)
        arrays, _ = strategy.aggregate_train(number, [reply(client, arrays["w"].numpy()) for client in range(3)])
        np.testing.assert_allclose(weights, arrays["w"].numpy(), rtol=0, atol=1e-6)


ROBUST = {
    "FedMedian": (Median(), {}),
    "FedTrimmedAvg": (TrimmedMean(0.3), {"beta": 0.3}),
    "MultiKrum": (Krum(0.3), {"num_malicious_nodes": 2, "num_nodes_to_select": 5}),
    "Krum": (Krum(0.3, keep=1), {"num_malicious_nodes": 2}),
}


@pytest.mark.parametrize("count", [7, 8])
@pytest.mark.parametrize("name", ROBUST)
def test_the_robust_rules_match_flower(name, count, flwr):
    app, (rule, options) = flwr.app, ROBUST[name]
    options = options | ({"num_nodes_to_select": count - 2} if name == "MultiKrum" else {})
    targets, sizes = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)), list(range(1, count + 1))
    targets[2] *= 1e6
    run = fit(Quadratic(START), Quadratics(targets, sizes=sizes), rounds=1, callbacks=[rule], wire="fp32")

    def reply(sent):
        trained = app.ArrayRecord({"w": app.Array(np.array(START) + sent.reply["update"]["w"].double().numpy())})
        content = {"arrays": trained, "metrics": app.MetricRecord({"num-examples": sizes[sent.site]})}
        metadata = app.Metadata(1, "", sent.site, 0, "", "", 0.0, 60.0, "train")
        return app.Message(content=app.RecordDict(content), metadata=metadata)

    arrays, _ = getattr(flwr.serverapp.strategy, name)(**options).aggregate_train(1, list(map(reply, run.trained())))
    np.testing.assert_allclose(run.model.w.detach(), arrays["w"].numpy(), rtol=0, atol=1e-6)
