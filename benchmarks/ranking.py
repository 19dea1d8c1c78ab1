"""Time one re-identification evaluation of MARS's size: 1,980 queries against 12,180 random embeddings of width 512."""

import resource
import time

import torch

from fedcv.video.retrieval import ReIDScores

GALLERY, QUERIES, WIDTH, IDENTITIES, CAMERAS = 12_180, 1_980, 512, 636, 6


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # Linux counts kilobytes


def main() -> None:
    torch.manual_seed(0)
    items = torch.randn(GALLERY, WIDTH), torch.randint(IDENTITIES, (GALLERY,)), torch.randint(CAMERAS, (GALLERY,))
    before, started = peak_megabytes(), time.perf_counter()
    metric = ReIDScores("trapezoid")
    metric.update(*items, torch.arange(GALLERY) < QUERIES, torch.ones(GALLERY))
    queries = metric.compute()["queries"]
    print(f"{queries} queries in {time.perf_counter() - started:.2f} s, with {peak_megabytes() - before:.0f} MB more")


if __name__ == "__main__":
    main()
