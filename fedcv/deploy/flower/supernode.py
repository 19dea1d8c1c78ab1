"""A site as a Flower SuperNode, through Flower's own client.

The ``flower-supernode`` program starts a new process for every message, which would load PyTorch and the data each
time, and it runs whatever code a server sends. This keeps one process, and takes only envelopes.
"""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto import message_pb2 as objects
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_object_tree, no_object_id_recompute
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcv.data.tables import read_text
from fedcv.deploy.flower.messages import record_objects, take_apart, unwrap, wrap
from fedcv.deploy.flower.retries import PASSING, retrying
from fedcv.errors import FedCVError
from fedcv.storage.files import write_text
from fedcv.system.console import say

_HEARTBEAT = 10.0
_SECONDS_TO_GO_OFFLINE = 2 * _HEARTBEAT + 5


class SuperNode:
    """It connects again after any break, for as long as it takes. The server then repeats its request.

    Args:
        authority: The certificate that has signed the server's. None makes the connection plain.
        id_file: Keeps the node's id, with which a restarted site can end its old connection.
    """

    def __init__(self, address: str, key: EllipticCurvePrivateKey, authority: Path | None, id_file: Path) -> None:
        self._address, self._public, self._id_file = address, public_key_to_bytes(key.public_key()), id_file
        try:
            certificates = None if authority is None else read_text(authority).encode("ascii")
            signs = [NodeAuthHttpInterceptor(key, key.public_key())]
            self._client = FleetHttpClient.from_server_address(
                address, authority is None, certificates, signs, retry_invoker=retrying(lambda: self._node is not None)
            )
        except (ssl.SSLError, UnicodeError) as error:
            raise FedCVError(f"{authority} is not a certificate.") from error
        self._node: Node | None = None
        self._closed = threading.Event()
        self._refused_since = 0.0
        self._unsure = False
        """Whether an activation may have succeeded, and its answer been lost. The key is then in use for a while."""
        threading.Thread(target=self._beat, daemon=True).start()

    def connect(self) -> str | None:
        """Try once, and say what was in the way. Raise if trying again would not help."""
        known = self._id_file.read_text(errors="replace") if self._id_file.exists() else ""
        try:
            with suppress(httpx.HTTPStatusError, ValueError):
                self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=int(known)))
            activation = fleet.ActivateNodeRequest(public_key=self._public, heartbeat_interval=_HEARTBEAT)
            node = Node(node_id=self._client.ActivateNode(activation).node_id)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            passing = status in PASSING or status > 500
            self._refused_since = 0.0 if passing else self._refused_since or time.monotonic()
            in_use = known or self._unsure
            if passing or (in_use and time.monotonic() - self._refused_since < _SECONDS_TO_GO_OFFLINE):
                self._unsure |= passing
                return f"it answers with status {status}"
            raise FedCVError(
                f"The server at {self._address} refused this site: "
                + (
                    "the two machines' clocks differ too much."
                    if status == 401
                    else "it does not know its key, has revoked it, or another process used it under 20 seconds ago."
                )
            ) from error
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                reason = str(error).partition("verify failed: ")[2].partition(" (_ssl")[0].rstrip(".")
                raise FedCVError(f"The server at {self._address} cannot be trusted: {reason}.") from error
            if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
                raise FedCVError(f"The server at {self._address} does not use TLS.") from error
            self._unsure |= not isinstance(error, httpx.ConnectError)
            return str(error) or type(error).__name__
        write_text(self._id_file, str(node.node_id))
        self._node, self._refused_since = node, 0.0
        return None

    def requests(self, patience: Callable[[], float]) -> Iterator[bytes]:
        """The server's requests, until none has come for ``patience()`` seconds. ``answer`` replies to the latest."""
        idle_since, told = time.monotonic(), False
        while time.monotonic() - idle_since < patience():
            if self._node is None and (obstacle := self.connect()):
                if not told:
                    say(f"Waiting for the server at {self._address} ({obstacle}).")
                told = True
            elif (request := self._pull()) is not None:
                yield request
                idle_since, told = time.monotonic(), False
                continue
            # The server holds a pull until it has a request, so only a site that is not connected waits long here.
            time.sleep(0.01 if self._node else min(0.01 + (time.monotonic() - idle_since) / 4, 2.0))

    def answer(self, sealed: bytes) -> None:
        asked = self._asked.metadata
        reply = Message(wrap(sealed), reply_to=self._asked)
        parts = take_apart(reply)
        with no_object_id_recompute():
            tree, header = get_object_tree(reply), message_to_proto(remove_content_from_message(reply))
        try:
            push = fleet.PushMessagesRequest(node=self._node, messages_list=[header], message_object_trees=[tree])
            accepted = self._client.PushMessages(push)
            for key in accepted.objects_to_push:
                part = objects.PushObjectRequest(node=self._node, run_id=asked.run_id, session_id=accepted.session_id)
                part.object_id, part.object_content = key, parts[key]
                self._client.PushObject(part)
        except httpx.HTTPError:
            self._node = None

    def close(self) -> None:
        """The node is left to go offline by itself: Flower discards the last answer of one that has signed off."""
        self._closed.set()
        self._client.close()

    def _pull(self) -> bytes | None:
        try:
            pulled = self._client.PullMessages(fleet.PullMessagesRequest(node=self._node))
            if not pulled.messages_list:
                return None
            self._asked = message_from_proto(pulled.messages_list[0])
            asked, parts = self._asked.metadata, {}
            for key in record_objects(pulled.message_object_trees[0]):
                wanted = objects.PullObjectRequest(node=self._node, run_id=asked.run_id, object_id=key)
                parts[key] = self._client.PullObject(wanted).object_content
        except httpx.HTTPError:
            self._node = None
            return None
        return unwrap(parts) if all(parts.values()) else None  # or else it has been withdrawn

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT / 2):
            with suppress(httpx.HTTPError, RuntimeError):  # the client may just have been closed
                if (node := self._node) is not None:
                    self._client.SendNodeHeartbeat(SendNodeHeartbeatRequest(node=node, heartbeat_interval=_HEARTBEAT))
