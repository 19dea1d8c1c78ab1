"""What the default policy of real sites costs: ridge on NIXMAS's five folds, and the recipe on eight data sets.

python benchmarks/site_policy.py DATA
"""

import argparse
import time
from pathlib import Path
from statistics import fmean

from fitting import fit
from privacy import NIXMAS

EIGHT = (
    *("100leaves", "NGs", "Scene-15", "Handwritten", "layouts/BBCSport_sparse_T", "layouts/3sources_sparse_extra"),
    *("layouts/MSRC_v1_fea", "layouts/Cora_named_views"),
)
CLUSTERING = [f"--config multiview --data.num_clients 12 --seed_everything {seed}" for seed in range(3)]


def measure(runs: list[str], data: Path, score: str) -> list[float]:
    """The mean score, MB per client and CPU seconds of the runs; and then the same under the policy."""
    found = []
    for policy in ("", "--config method/site_policy"):
        started = time.process_time()
        summaries = [fit(f"{run} {policy}", data) for run in runs]
        found += [
            fmean(100 * s["metrics"][score] for s in summaries),
            fmean(s["bytes_per_client"] / 1e6 for s in summaries),
        ]
        found.append((time.process_time() - started) / len(runs))
    return found


def row(title: str, values: list[float]) -> list[float]:
    print(f"| {title} | {' | '.join(f'{value:.1f}' for value in values)} |", flush=True)
    return values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder that holds nixmas/ and multiview/.")
    data = parser.parse_args().data
    print("| | Plain | MB | Seconds | Under the policy | MB | Seconds |\n|---|---|---|---|---|---|---|")
    fit(NIXMAS[0], data / "nixmas")  # so that encoding the clips is not timed
    row("Ridge on NIXMAS, unseen top-1", measure(NIXMAS, data / "nixmas", "unseen/top1"))
    rows = [row(Path(name).name, measure(CLUSTERING, data / f"multiview/{name}.mat", "acc")) for name in EIGHT]
    row("The recipe, mean ACC", [fmean(column) for column in zip(*rows, strict=True)])
