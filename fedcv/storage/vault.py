"""What a client holds outside its state, because no dropped reply and no resumed run may undo it."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fedcv.errors import FedCVError, require
from fedcv.storage.digests import digest
from fedcv.storage.files import flush, read_json, write_text

FORMAT_VERSION, SITE_FORMAT_VERSION = 1, 2
FILE = "ledger.json"
SECRETS, LEDGER = GROUPS = "_secrets", "_ledger"
"""The groups under which the two are lent with a client's state."""

Ledgers = dict[str, dict[str, Any]]
"""By client, numbers and lists of them by name."""
_ROUNDING = 1e-8


class Budget(NamedTuple):
    """What a site's operator lets each record spend, over all runs. Their ε add up, and so do their δ."""

    epsilon: float
    delta: float


class Vault:
    """Secrets, which stay in memory, and ledgers of numbers, which go to the disk.

    The numbers only grow. If the clients or their data are not those that the file has, any sample may now be at any
    client. So each starts from the most that one had, and no new name or changed row renews a budget.
    """

    def __init__(self) -> None:
        self.ledgers: Ledgers = {}
        self._secrets: dict[str, dict[str, Tensor]] = {}
        self._path: Path | None = None
        self._changed = False

    def open(self, folder: Path, clients: dict[str, int], data: str = "") -> None:
        """Keep the ledgers in a folder, and take any that it has.

        Args:
            clients: Their numbers of samples.
            data: Identifies which samples each has.
        """
        self._path, self._holdings = folder / FILE, {"clients": clients, "data": data}
        if self._path.exists():
            self.ledgers = self._read(self._path)

    def lend(self, client: str, state: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """The client's state, with what it has here."""
        if client in self._secrets:
            state = state | {SECRETS: self._secrets[client]}
        if client in self.ledgers:
            state = state | {LEDGER: {n: torch.tensor(v, dtype=torch.float64) for n, v in self.ledgers[client].items()}}
        return state

    def take(self, client: str, changes: dict[str, dict[str, Tensor]]) -> None:
        if SECRETS in changes:
            self._secrets[client] = changes[SECRETS]
        ledger = {name: values.tolist() for name, values in changes.get(LEDGER, {}).items()}
        if ledger and ledger != self.ledgers.get(client):
            self.ledgers[client], self._changed = ledger, True

    def flush(self) -> None:
        """Before a reply leaves."""
        if self._changed and self._path is not None:
            self._write(self._path)
        self._changed = False

    def _write(self, path: Path) -> None:
        write_text(path, json.dumps(self._content()) + "\n")
        flush(path.parent)

    def _content(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._holdings, "ledgers": self.ledgers}

    def _read(self, path: Path) -> Ledgers:
        stored = _stored(path)
        if all(stored.get(key, now) == now for key, now in self._holdings.items()):
            return stored["ledgers"]
        most = _most(stored["ledgers"].values())
        return dict.fromkeys(self._holdings["clients"], most) if most else {}


class SiteVault(Vault):
    """A real site's. Its ledgers belong to its key, so every run with that key shares them, one run at a time.

    The clients' ledgers make up the open account, which covers the ``records`` that they have trained on. A new run
    closes it, and its whole ε and δ then count against each of those. An account without records counts against all.

    Args:
        folder: The ledger's.
        earlier: The site's folder of runs, where an earlier version kept them. One found there is taken over.
        budget: Without one, a record has that of the first private run that uses it.
    """

    def __init__(self, folder: Path, earlier: Path, budget: Budget | None = None) -> None:
        super().__init__()
        self._folder, self._earlier, self._budget = folder, earlier / FILE, budget
        self._lock: FileLock | None = None
        self._present: list[str] = []
        self._pool: str | None = None
        self._open: dict[str, Any] = {}
        self._closed: list[dict[str, Any]] = []

    def spent(self, records: list[str], terms: Sequence[float], resumes: bool) -> set[str]:
        """Before a private run: which records it cannot use. Data that does not name them is the one record "".

        A run that ``resumes`` stays with the open account. So does one that repeats a run which was cut short.

        Args:
            records: All that the site has, whether or not this run would train on them.
            terms: The run's ε and δ, and 1 if its unit is the client.
        """
        self._present, path = records, self._load()
        changed = self._name_records()
        most, spent = _most(self.ledgers.values()), self._beyond_budget(self._closed, terms)
        if "terms" in most and not resumes:
            same = most["terms"][:3] == list(terms) and self._open["pool"] in (None, self._pool_without(spent))
            if not (same and most["spent"] < 1 - _ROUNDING):
                closed = [*self._closed, {"terms": most["terms"][:3], "records": self._open["records"]}]
                if (spent := self._beyond_budget(closed, terms)) != set(records or [""]):
                    self._closed, self._open, self.ledgers, changed = closed, {"records": [], "pool": None}, {}, True
        self._pool = self._pool_without(spent)
        if changed:
            self._write(path)
        return spent

    def open_for(self, sites: Iterable[Any], seed: int) -> None:
        """Take the ledgers of those that train. The seed may have dealt samples to clients."""
        clients, path = [site for site in sites if site.train is not None], self._load()
        data = digest([seed, *(client.fingerprint for client in clients)])
        self.open(self._folder, {client.name: client.samples for client in clients}, data)
        covered, takes_over = self._open["records"], self._takes_over(path)
        used = self._present if takes_over else [record for client in clients for record in client.records]
        named = self._present and covered is not None
        self._open = {"records": sorted({*covered, *used}) if named else None, "pool": self._pool}
        if takes_over:
            for client, ledger in self._read(self._earlier).items():
                self.ledgers[client] = _together(self.ledgers.get(client), ledger)
            self._write(path)
            self._earlier.unlink()

    def share_left(self, records: list[str]) -> float:
        """The mean share of its budget that a record has left, over these and all that have spent any."""
        self._load()
        accounts, most = [account | {"spent": 1} for account in self._closed], _most(self.ledgers.values())
        costs = _by_record(accounts + [self._open | most] * ("terms" in most), records)
        limit = self._budget and self._budget.epsilon
        shares = [
            sum(one["spent"] * (one["terms"][0] / limit if limit else 1) for one in own) for own in costs.values()
        ]
        return round(sum(max(0, 1 - share) for share in shares) / len(shares), 4)

    def _load(self) -> Path:
        self._known = _bytes_of(path := self._folder / FILE)
        stored = {"clients": {}, "ledgers": {}} if self._known is None else _stored(path)
        self._holdings = {key: stored[key] for key in ("clients", "data") if key in stored}
        self.ledgers, self._closed = stored["ledgers"], stored.get("closed", [])
        self._open = {"records": stored.get("records") if self.ledgers else [], "pool": stored.get("pool")}
        return path

    def _name_records(self) -> bool:
        """What was spent on samples without ids may have been spent on any that is here now, and on no later one."""
        accounts = [(one, one["terms"]) for one in self._closed] + [
            (self._open, _most(self.ledgers.values()).get("terms"))
        ]
        unnamed = [
            one for one, terms in accounts if one["records"] is None and terms and not terms[2] and self._present
        ]
        for account in unnamed:
            account["records"] = sorted(set(self._present))
        return bool(unnamed)

    def _beyond_budget(self, accounts: list[dict[str, Any]], terms: Sequence[float]) -> set[str]:
        def affords(own: list[dict[str, Any]]) -> bool:
            epsilons, deltas, units = zip(terms, *(account["terms"] for account in own), strict=True)
            if self._budget is None or len(set(units)) > 1:
                return not own
            return max(sum(epsilons) / self._budget.epsilon, sum(deltas) / self._budget.delta) <= 1 + _ROUNDING

        spent = {record for record, own in _by_record(accounts, self._present).items() if not affords(own)}
        return spent & set(self._present) if self._present else {""} if spent else set()

    def _pool_without(self, spent: set[str]) -> str:
        return digest(sorted(set(self._present) - spent))

    def _content(self) -> dict[str, Any]:
        return super()._content() | {"format_version": SITE_FORMAT_VERSION, **self._open, "closed": self._closed}

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _write(self, path: Path) -> None:
        """The first write takes the file until the run ends. A run that spends nothing needs only to read there."""
        busy = f"Another run is spending the privacy budget in {path}. Wait until it has ended."
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or FileLock(path.with_name(f".{FILE}.lock"), timeout=0, thread_local=False)
            if not self._lock.is_locked:
                self._lock.acquire()
            require(_bytes_of(path) == self._known, f"The privacy budget in {path} has changed during this run.")
            super()._write(path)
        except Timeout:
            raise FedCVError(busy) from None
        except OSError as error:
            advice = "Nothing was sent. Let this site write to that folder"
            raise FedCVError(f"The privacy budget cannot be recorded in {path}: {error.strerror}. {advice}.") from error
        self._known = _bytes_of(path)

    def _takes_over(self, path: Path) -> bool:
        return self._earlier.exists() and self._earlier.resolve() != path.resolve()


def folder_without_keys(site: str, data: str | Path | None) -> Path:
    """Where a site on a plain connection keeps its ledger: it belongs to the site's name, and its data's place."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "fedcv" / f"site-{site}-{digest(str(Path(data or '').expanduser().resolve()))}"


def _stored(path: Path) -> dict[str, Any]:
    stored = read_json(path, FORMAT_VERSION, SITE_FORMAT_VERSION)
    sound = all(isinstance(stored.get(key), dict) for key in ("clients", "ledgers"))
    require(sound and all(isinstance(one, dict) for one in stored["ledgers"].values()), f"{path} is damaged.")
    return stored


def _by_record(accounts: list[dict[str, Any]], records: list[str]) -> dict[str, list[dict[str, Any]]]:
    """The accounts that count against each of these records, and against each that any account names."""
    common = [account for account in accounts if account["records"] is None]
    found = defaultdict(common.copy, {record: list(common) for record in records})
    for account in accounts:
        for record in account["records"] or ():
            found[record].append(account)
    return found or {"": common}


def _bytes_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _most(ledgers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    most: dict[str, Any] = {}
    for ledger in ledgers:
        most |= {name: max(value, most.get(name, value)) for name, value in ledger.items()}
    return most


def _together(one: dict[str, Any] | None, other: dict[str, Any]) -> dict[str, Any]:
    """Two folders' ledgers of one client. Shares under other terms cannot be added, and so leave nothing."""
    if one is None or "spent" not in one.keys() & other.keys():
        return _most([one or {}, other])
    return one | {"spent": one["spent"] + other["spent"] if one["terms"] == other["terms"] else 1.0}
