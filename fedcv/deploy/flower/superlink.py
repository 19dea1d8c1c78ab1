"""Flower's SuperLink, inside the server's process."""

import asyncio
import logging
import socket
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import Message, MessageType, Metadata
from flwr.app.message import make_message
from flwr.common.constant import HEARTBEAT_PATIENCE, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.node_pb2 import NodeInfo
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.inflatable.inflatable_object import get_object_tree, iterate_object_tree, no_object_id_recompute
from flwr.supercore.object_store import NoObjectInStoreError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet.router import router as fleet_router

from fedcv.deploy.dispatcher import Presence
from fedcv.deploy.flower.messages import record_objects, take_apart, unwrap, wrap
from fedcv.deploy.keys import CERTIFICATE, SERVER_KEY
from fedcv.errors import FedCVError, require

_log = logging.getLogger("fedcv")
_LIFETIME = 365 * 24 * 3600.0
_LARGEST_REQUEST = 2**25
_SECONDS_HELD = 4.0


@dataclass
class _Request:
    sealed: bytes
    message_id: str = ""
    """Empty while it waits for the site to be online."""
    activation: str = ""
    reply_id: str = ""


class _Bell:
    """Wakes the sites that are waiting for a request. They are known by their keys, as their headers have those."""

    def __init__(self) -> None:
        self._waiting: dict[Future[None], bytes] = {}
        self._lock, self.is_closed = threading.Lock(), False

    @contextmanager
    def listening(self, key: bytes) -> Iterator[Future[None]]:
        rung = Future[None]()
        with self._lock:
            self._waiting[rung] = key
        try:
            yield rung
        finally:
            with self._lock:
                self._waiting.pop(rung, None)

    def ring(self, key: bytes) -> None:
        with self._lock:
            for rung in [rung for rung, own in self._waiting.items() if self.is_closed or own == b64encode(key)]:
                del self._waiting[rung]
                rung.set_result(None)

    def close(self) -> None:
        """Wake all, and hold none from now on."""
        self.is_closed = True
        self.ring(b"")


class SuperLink:
    """A ``Channel`` to the SuperNodes whose keys it has admitted. Any thread may admit, and ask who is there."""

    def __init__(self, state: LinkState, keys: Mapping[str, EllipticCurvePublicKey]) -> None:
        self._state, self._objects, self._lock = state, state.object_store, threading.Lock()
        self._nodes: dict[str, tuple[int, bytes]] = {}
        self._requests: dict[str, _Request] = {}
        self.bell = _Bell()
        self.admit(keys)
        self._start_run()

    @property
    def sites(self) -> list[str]:
        return list(self._nodes)

    def admit(self, keys: Mapping[str, EllipticCurvePublicKey]) -> None:
        """Take these keys and no others. A site whose key has gone is refused from its next request on."""
        wanted, state = {site: public_key_to_bytes(key) for site, key in keys.items()}, self._state
        with self._lock:
            kept = {site: held for site, held in self._nodes.items() if wanted.get(site) == held[1]}
            for node, key in (held for site, held in self._nodes.items() if site not in kept):
                state.delete_node(NOOP_FLWR_AID, node)
                del state.node_public_key_to_node_id[key]  # type: ignore[attr-defined]  # or it could never come back
            self._nodes = {
                site: kept.get(site) or (state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0), key)
                for site, key in wanted.items()
            }

    def presence(self) -> dict[str, Presence]:
        """Of the sites that have connected."""
        return {
            site: Presence(
                node.status == NodeStatus.ONLINE,
                node.last_activated_at,
                node.online_until - HEARTBEAT_PATIENCE * node.heartbeat_interval,
            )
            for site, node in self._node_info().items()
            if node.last_activated_at
        }

    def _node_info(self) -> dict[str, NodeInfo]:
        sites = {node: site for site, (node, _) in self._nodes.items()}
        return {sites[node.node_id]: node for node in self._state.get_node_info(node_ids=list(sites))}

    def post(self, site: str, request: bytes) -> None:
        if site in self._requests:
            self._withdraw(self._requests[site])
        self._requests[site] = _Request(request)

    def collect(self) -> dict[str, bytes]:
        if not self._state.acknowledge_task_heartbeat(self._task):  # Flower ends a run that is silent for a minute
            for request in self._requests.values():
                self._withdraw(request)
            self._start_run()
        answers, nodes = {}, self._node_info()
        for site, request in list(self._requests.items()):
            if (node := nodes.get(site)) is None:
                self._withdraw(self._requests.pop(site))
            elif request.message_id and (answer := self._answer(request)) is not None:
                answers[site] = answer
                self._withdraw(self._requests.pop(site))
            elif node.status == NodeStatus.ONLINE and (
                not request.message_id or request.activation != node.last_activated_at  # it has connected anew
            ):
                self._withdraw(request)
                request.message_id = self._send(node.node_id, request.sealed)
                request.activation = node.last_activated_at
                self.bell.ring(node.public_key)
        return answers

    def _start_run(self) -> None:
        """A run with no app: sites run the code that they have installed, and none that is sent to them."""
        state = self._state
        self._run = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
        self._task = state.get_run_info(run_ids=[self._run])[0].primary_task_id or 0
        state.claim_task(self._task)
        state.activate_task(self._task)

    def _send(self, node: int, sealed: bytes) -> str:
        ends = SUPERLINK_NODE_ID, node
        metadata = Metadata(self._run, "", *ends, "", "", time.time(), _LIFETIME, MessageType.QUERY)
        message = make_message(metadata, wrap(sealed))
        objects = take_apart(message)
        with no_object_id_recompute():
            missing = self._objects.preregister(self._run, get_object_tree(message))
        for key in missing:
            self._objects.put(key, objects[key])
        return self._state.store_message_ins(make_message(metadata, wrap(b""))) or ""

    def _answer(self, request: _Request) -> bytes | None:
        """The answer, once all of it has come. If it never can, the request is made ready to be sent again."""
        try:
            for reply in () if request.reply_id else self._state.get_message_res({request.message_id}, self._run):
                request.reply_id = reply.metadata.message_id
                if reply.has_error():
                    raise KeyError(request.reply_id)
            if not request.reply_id:
                return None
            tree = self._objects.get_object_tree(request.reply_id)
            keys = [part.object_id for part in iterate_object_tree(tree)]
            objects = {key: self._state.get_object(self._run, key) for key in keys}
            if None in objects.values():
                raise KeyError(request.reply_id)
        except (KeyError, NoObjectInStoreError):
            self._withdraw(request)
            return None
        whole = {key: content for key, content in objects.items() if content}
        return unwrap({key: whole[key] for key in record_objects(tree)}) if len(whole) == len(objects) else None

    def _withdraw(self, request: _Request) -> None:
        if request.message_id:
            for reply in self._late_replies(request):
                request.reply_id = reply.metadata.message_id
            self._state.delete_messages({request.message_id})
            self._objects.delete(request.message_id)
            self._objects.delete(request.reply_id)
        request.message_id = request.reply_id = ""

    def _late_replies(self, request: _Request) -> list[Message]:
        try:
            return [] if request.reply_id else self._state.get_message_res({request.message_id}, self._run)
        except KeyError:  # Flower has dropped the request itself
            return []


@contextmanager
def listen(
    host: str, port: int, keys: Mapping[str, EllipticCurvePublicKey], tls: Path | None
) -> Iterator[tuple[SuperLink, int]]:
    """Yield the link, and its port. ``tls`` is the folder with the server's certificate and key."""
    app = _fleet_app()
    link = SuperLink(app.state.linkstate_factory.state(), keys)
    files: dict[str, Any] = {"ssl_certfile": tls / CERTIFICATE, "ssl_keyfile": tls / SERVER_KEY} if tls else {}
    fleet = _FleetOnly(app, link.bell)
    config = uvicorn.Config(
        fleet, lifespan="off", ws="none", log_config=None, log_level="critical", proxy_headers=False, **files
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise FedCVError(
            f"--keys: {CERTIFICATE} and {SERVER_KEY} in {tls} are not a certificate and its key."
        ) from error
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FedCVError(f"--address: cannot listen on {host}:{port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        thread.start()
        while not server.started:
            require(thread.is_alive(), "Flower's SuperLink did not start.")
            time.sleep(0.01)
        try:
            yield link, listener.getsockname()[1]
        finally:
            server.should_exit = True
            link.bell.close()
            thread.join(5)


def _fleet_app() -> Any:
    """Only the API that sites use. The SuperLink's others would let anyone register a key, or start a run.

    Their layers go with them, as each would cost time on every one of a solver's thousands of requests.
    """
    app: Any = create_app()
    app.state.enable_supernode_auth = True
    app.router.routes.clear()
    app.include_router(fleet_router)
    app.user_middleware = [layer for layer in app.user_middleware if not layer.cls.__name__.startswith("Control")]
    return app


class _FleetOnly:
    """Turns away requests that are too large or for another API, and logs the sites that are refused.

    It holds back the answer that a site has no request until it has one, so that sites need not ask again and again.
    """

    def __init__(self, app: Any, bell: _Bell) -> None:
        self._app, self._bell = app, bell

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def watch(event: dict[str, Any]) -> None:
            if scope["path"].endswith("/activate-node") and event.get("status", 200) != 200:
                _log.warning(
                    "Refused a site at %s: its key is unknown, revoked, or in use.", (scope["client"] or ["?"])[0]
                )
            empty = event.get("status") == 200 and dict(event["headers"]).get(b"content-length") == b"0"
            if empty and scope["path"].endswith("/pull-messages") and not self._bell.is_closed:
                await asyncio.wait([asyncio.wrap_future(rung)], timeout=_SECONDS_HELD)
            await send(event)

        headers = dict(scope["headers"])
        length, key = headers.get(b"content-length", b""), headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER.encode(), b"")
        if scope["path"].startswith("/v1/fleet/") and length.isdigit() and int(length) <= _LARGEST_REQUEST:
            with self._bell.listening(key) as rung:
                await self._app(scope, receive, watch)
        else:
            await send({"type": "http.response.start", "status": 404})
            await send({"type": "http.response.body"})
