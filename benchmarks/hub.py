"""A hub and many standing sites on 127.0.0.1: the hub's memory and open files over many runs, and an idle site's CPU.

The sites are forked from this process, so that they share PyTorch's memory. The hub is a process of its own. The data
is synthetic, and the sites have the default policy. It reads /proc, and so needs Linux.
"""

import argparse
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # which an optimiser imports

import fedcv.cli.commands
import fedcv.deploy.flower.supernode  # noqa: F401  # once, and not in each site
from fedcv.cli import main
from fedcv.deploy.queue import FINISHED, PENDING, HubFolder, Job
from fedcv.deploy.status import status_of

RUN = "--config clips --model.width 32 --model.depth 1 --data.feature_frames 4 --data.test_subjects s0"
RUN += " --trainer.rounds 1 --trainer.local_epochs 1"


def be_a_site(name: str, address: str) -> None:
    (folder := Path(name)).mkdir()
    rng, rows = np.random.default_rng(list(name.encode())), ["path,camera,label,subject"]
    for label, subject in np.ndindex(2, 6):
        np.save(folder / f"{label}{subject}.npy", np.eye(8)[label] + rng.normal(size=(4, 8)))
        rows.append(f"{label}{subject}.npy,{name},{label},s{subject}")
    (folder / "clips.csv").write_text("\n".join(rows))
    sys.stderr = (folder / "log").open("w", buffering=1)
    own = f"--keys keys/{name} --data.path {name} --data.cache_dir cache"
    sys.exit(main(f"join --stay --address {address} {own}".split()))


def held_by(pid: int) -> tuple[float, int]:
    """Resident megabytes, and open files."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, len(list(Path(f"/proc/{pid}/fd").iterdir()))


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(hub: int, sites: list[int], runs: int, idle: float) -> None:
    folder = HubFolder(Path("hub"))
    assert main(["submit", "hub", *RUN.split()]) == 0
    print("run  hub's MB  open files  a site's MB  open files")
    for number in range(1, runs + 1):
        while (job := folder.job(str(number))).state in PENDING:
            time.sleep(0.5)
        assert job.state == FINISHED and len(job.learnt_from) == len(sites), job.reason
        time.sleep(1)
        print("{:3} {:9.1f} {:11} {:12.1f} {:11}".format(number, *held_by(hub), *held_by(sites[0])), flush=True)
        if number < runs:
            folder.submit(Job(job.config, job.for_sites, job.rounds))
    time.sleep(5)
    before = np.array([cpu_seconds(pid) for pid in (hub, *sites)])
    time.sleep(idle)
    shares = (np.array([cpu_seconds(pid) for pid in (hub, *sites)]) - before) / idle
    assert all(site["connected"] for site in status_of(folder)["sites"])
    print(f"Idle, as shares of a core: the busiest site {shares[1:].max():.2%}, and the hub {shares[0]:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=20)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--idle", type=float, default=60, help="Seconds over which the idle CPU is measured.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        names = [f"site{number}" for number in range(options.sites)]
        assert main(["keys", "keys", "--host", "127.0.0.1", "--sites", ",".join(names)]) == 0
        command = [sys.executable, "-m", "fedcv", "hub", "hub", "--address", address, "--keys", "keys/server"]
        gc.freeze()  # or each site would copy the pages that its collector walks
        sites = [multiprocessing.get_context("fork").Process(target=be_a_site, args=(n, address)) for n in names]
        with subprocess.Popen(command) as hub:
            try:
                for site in sites:
                    site.start()
                measure(hub.pid, [site.pid for site in sites], options.runs, options.idle)
            finally:
                for site in multiprocessing.active_children():
                    site.terminate()
                    site.join()
                hub.terminate()
