"""A hub and standing sites in one process, with real keys, and the commands that act on its folder."""

import gc
import json
from pathlib import Path

import numpy as np

from fedcv.cli import main
from fedcv.cli.site_options import read_allowance
from fedcv.data.policy import SitePolicy
from fedcv.deploy import keys
from fedcv.deploy.connection import Connection, Door
from fedcv.deploy.dispatcher import Presence
from fedcv.deploy.hub import Hub
from fedcv.deploy.premises import Premises
from fedcv.deploy.queue import HubFolder
from fedcv.deploy.server import Patience
from fedcv.deploy.standing import StandingSite
from fedcv.deploy.status import status_of
from tests.deploy.test_protocol import Wires

CLIPS = "--config clips --data.feature_frames 2 --data.test_subjects s0,s1,s2"
RIDGE = f"{CLIPS} --config method/ridge --model.random_features 8 --trainer.rounds 1"
RIDGE += " --trainer.callbacks.solver direct --trainer.callbacks.penalty 0.2"
NETWORK = (
    f"{CLIPS} --model.width 4 --model.depth 1 --trainer.local_epochs 1 --trainer.rounds 2 --trainer.evaluate_every 2"
)


def add_clips(site, subjects=range(9)):
    """Synthetic features of two classes, from a camera that has the site's name."""
    (folder := Path(site, "data")).mkdir(parents=True, exist_ok=True)
    rows = [] if (folder / "clips.csv").exists() else ["path,camera,label,subject"]
    for subject in subjects:
        for label in range(2):
            noise = np.random.default_rng([*site.encode(), subject, label]).normal(size=(2, 4))
            np.save(folder / f"{label}-{subject}.npy", np.eye(4)[label] + 0.3 * noise)
            rows.append(f"{label}-{subject}.npy,{site},{label},s{subject}")
    with (folder / "clips.csv").open("a") as manifest:
        manifest.write("\n".join(rows) + "\n")


class Switchboard(Wires):
    """Only the admitted sites that are running answer."""

    def __init__(self):
        super().__init__({}, None)

    def admit(self, keys):
        self.sites = list(keys)

    def presence(self):
        return {site: Presence(True, str(id(self.hosts[site])), 0.0) for site in self.sites if site in self.hosts}

    def collect(self):
        away = {site: self._posted.pop(site) for site in list(self._posted) if site not in self.presence()}
        answers = super().collect()
        self._posted |= away
        return answers


class Standing:
    """The sites' keys and data are shared by all that a test makes. Their other files are under ``folder``."""

    def __init__(self, sites="a b c", folder="hub", quorum=1.0, **rules):
        gc.freeze()  # each party collects after each run, and would walk all that earlier tests have imported
        self.folder, self.link = HubFolder(Path(folder)).create(), Switchboard()
        if not Path("keys").exists():
            keys.make_keys(Path("keys"), ["127.0.0.1"], sites.split())
        for site in sites.split():
            self.start(site, **rules)
        self._door, self._patience = Door(Connection("127.0.0.1:0", "keys/server", False, [])), Patience(0.01, quorum)
        self.restart()

    def restart(self):
        self.hub = Hub(self.folder, self.link, self._door, self._patience)
        self.hub.report()

    def start(self, site, budget=None, allow=(), options=""):
        if not Path(site, "data").exists():
            add_clips(site)
        if site in self.link.hosts:
            self.link.hosts[site].close()
        own, home = Path("keys", site), Path(f"{self.folder.path.name}-{site}")
        secrets = keys.shared_secret(own), keys.secret_of(keys.private_key(own)[1])
        premises = Premises(site, home, SitePolicy(allow=allow), budget, keys.SiteIdentity(own), own, *secrets)
        allowance = read_allowance(f"join --stay --data.path {site}/data {options}".split())[1]
        self.link.hosts[site] = StandingSite(premises, allowance)

    def command(self, line):
        command, *words = line.split()
        return main([command, str(self.folder.path), *words])

    def run(self, *lines):
        """Submit each, empty the queue, and return the status of the last run."""
        for line in lines:
            assert self.command(f"submit {line}") == 0
        while self.hub.step():
            pass
        return self.status()["runs"][-1]

    def status(self):
        self.hub.report()
        return status_of(self.folder)


def summary(run):
    return json.loads(Path(run["folder"], "summary.json").read_text())


def model(run):
    return Path(run["folder"], "model.safetensors").read_bytes()
