"""Where the server is, and how the parties know each other."""

import importlib
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcv.errors import FedCVError, listing, require
from fedcv.system.console import say


@dataclass(frozen=True)
class Connection:
    """As the command line has it.

    Attributes:
        keys: This machine's folder of keys.
        names: For an ``insecure`` connection, the sites' names at the server, or its own at a site.
    """

    address: str | None
    keys: str | None
    insecure: bool
    names: list[str]

    def keys_folder(self, names_option: str) -> Path | None:
        if self.insecure:
            require(not self.keys, "Give --keys or --insecure, not both.")
            require(self.names, f"--insecure needs --{names_option}.")
            keys_module().check_names(self.names)
            return None
        require(self.keys, "--keys is not set. Make keys with fedcv keys. A plain connection needs --insecure.")
        require(not self.names, f"--{names_option} is for --insecure. With --keys, the key files give the names.")
        folder = Path(self.keys or "").expanduser()
        require(folder.is_dir(), f"--keys: there is no folder {folder}.")
        return folder

    def host_and_port(self, example: str) -> tuple[str, int]:
        found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", text := self.address or "")
        if not found or int(found[3]) > 65535:
            raise FedCVError(
                f"--address must be a host and a port, such as {example}" + (f", not {text}." if text else ".")
            )
        return found[1] or found[2], int(found[3])


class Door:
    """Whom a server admits: the sites in its folder of keys, or those that a plain connection names."""

    def __init__(self, connection: Connection) -> None:
        self._address, self._folder = connection.host_and_port("0.0.0.0:9092"), connection.keys_folder("sites")
        self._module, self._stamps = keys_module(), None
        named = {name: self._module.open_key(name).public_key() for name in connection.names}
        self._keys: dict[str, Any] = self._module.public_keys(self._folder) if self._folder else named

    def keys(self, warn: Callable[[FedCVError], None]) -> dict[str, Any]:
        """As they are now. A file that cannot be read may be half copied, so its site keeps the key that it had."""
        if self._folder is not None:
            stamps: Any = {path.stem: path.stat().st_ctime_ns for path in self._module.site_files(self._folder)}
            if stamps != self._stamps:
                found, before = self._module.public_keys(self._folder, warn), self._keys
                held = {site: key for site, key in before.items() if key not in found.values()} | found
                self._keys, self._stamps = {site: held[site] for site in stamps if site in held}, stamps
        return self._keys

    def certificates(self) -> list[str]:
        return self._module.certificates(self._folder) if self._folder else []

    @contextmanager
    def opened(self, barred: Container[str] = ()) -> Iterator[Any]:
        """Listen, and yield the link to the sites."""
        from fedcv.deploy.flower.superlink import listen

        keys = {site: key for site, key in self._keys.items() if site not in barred}
        require(self._keys, f"--keys: {self._folder} has no sites/NAME.pub, so no site could join.")
        with listen(*self._address, keys, self._folder) as (link, port):
            plain = "" if self._folder else ", WITHOUT TLS,"
            say(f"Listening on {self._address[0]}:{port}{plain} for the sites {listing(keys)}.")
            yield link


def keys_module() -> Any:
    importlib.import_module("fedcv.deploy.flower")  # it names the extra, if that is missing
    return importlib.import_module("fedcv.deploy.keys")
