"""Top-1 on NIXMAS's main fold, when 3 of 15 clients send flipped or huge updates.

python benchmarks/attacks.py DATA/nixmas
"""

import argparse
from pathlib import Path

import torch
from fitting import fit

import fedcv

RULES = ("fedavg", "median", "trimmed_mean", "krum")
OPTIONS = "--config nixmas --data.num_clients 15 --trainer.evaluate_every 30 --trainer.checkpoint_every 30"


class Attack(fedcv.Callback):
    """Every fifth client sends its update times −4, which cancels four honest ones; or noise 100 times as large."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def on_train_end(self, client: fedcv.Client) -> None:
        for name, change in client.update.items() if client.id % 5 == 0 and self.kind != "none" else ():
            noise = 100 * change.square().mean().sqrt() * torch.randn_like(change)
            client.update[name] = -4 * change if self.kind == "flipped" else noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    print("| Rule, with top-1 seen and unseen | No attack | Flipped | Huge |\n|---|---|---|---|")
    for rule in RULES:
        attacked = f"{OPTIONS} --config method/{rule} --trainer.callbacks+=attacks.Attack --trainer.callbacks.kind"
        runs = [fit(f"{attacked} {kind}", data)["metrics"] for kind in ("none", "flipped", "huge")]
        cells = [f"{100 * scores['seen/top1']:.1f}, {100 * scores['unseen/top1']:.1f}" for scores in runs]
        print(f"| `{rule}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
