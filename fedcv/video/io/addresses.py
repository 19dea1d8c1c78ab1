"""The addresses of cameras, which often hold a password."""

import re
from collections.abc import Iterable
from pathlib import PurePath

SCHEMES = ("rtsp", "rtsps", "http", "https")
DEVICE = "device:"


def is_device(address: str) -> bool:
    return address.startswith((DEVICE, "/dev/video", "/dev/v4l/"))


def is_live(address: object) -> bool:
    return isinstance(address, str) and (is_device(address) or bool(re.match(r"\s*[A-Za-z][\w+.-]+://", address)))


def without_secrets(address: str) -> str:
    """Only the scheme, the host and the port. Cameras take passwords before the host, in the path and in the query."""
    if is_device(address):
        return address
    scheme, _, rest = address.partition("://")
    login, _, rest = rest.rpartition("@")
    host = re.match(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(?=[/?#]|$)", rest)
    return f"{scheme}://{host[0] if host and not re.search('[/?#]', login) else '…'}"


def hide_secrets(message: str, arguments: Iterable[str]) -> str:
    """A message without the addresses in a command's arguments, also where one has been taken for a path."""
    for found in filter(None, (re.search(r"[A-Za-z][\w+.-]+://.+", argument) for argument in arguments)):
        for form in (found[0], repr(found[0])[1:-1], str(PurePath(found[0]))):
            message = message.replace(form, without_secrets(found[0]))
    return message
