"""The files that secure a deployment: the server's TLS certificate, and a key for each site.

A server's folder has server.crt, server.key and sites/NAME.pub. A site's has ca.crt, NAME.key and peers/NAME.pub.
"""

import datetime
import hashlib
import ipaddress
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedcv.data.policy import SINGLE_REPLIES, Refusal
from fedcv.data.tables import natural_key, read_text
from fedcv.errors import FedCVError, require

AUTHORITY, CERTIFICATE, SERVER_KEY = "ca.crt", "server.crt", "server.key"
_PEERS, _SHARED = "peers", "shared.secret"
_VALID = datetime.timedelta(days=825)


def check_names(sites: Sequence[str]) -> None:
    for name in sites:
        require(
            re.fullmatch(r"\w[\w.-]{0,63}", name) and name.casefold() != "server",
            f"{name!r} cannot be a site's name. Use up to 64 letters, digits, dots and dashes, but not server.",
        )
    require(len({name.casefold() for name in sites}) == len(sites), "A site is named twice.")


def make_keys(folder: Path, hosts: Sequence[str], sites: Sequence[str]) -> None:
    """Write folder/server, and folder/NAME for each site. No key is ever replaced."""
    check_names(sites)
    server = folder / "server"
    for name in sites:
        taken = (server / "sites" / f"{name}.pub").exists() or (folder / name / f"{name}.key").exists()
        require(not taken, f"{folder} already has a key for {name}. Delete it and its .pub file to make another.")
    is_new = not (server / SERVER_KEY).exists()
    if not is_new:
        require(not hosts, f"{server} already has a certificate. Leave out --host to add sites.")
    else:
        require(hosts, "--host is not set: give the names or addresses by which the sites will reach the server.")
        for path in (server / AUTHORITY, server / CERTIFICATE, *(folder / name / AUTHORITY for name in sites)):
            require(not path.exists(), f"The keys would replace your {path}. Choose another folder.")
        _certify(server, hosts)
    authority = (server / AUTHORITY).read_bytes()
    for path in (folder / name / AUTHORITY for name in sites):
        require(not path.exists() or path.read_bytes() == authority, f"The keys would replace your {path}.")
    secret = secrets.token_hex(32) if is_new else next(filter(None, map(shared_secret, sorted(folder.iterdir()))), None)
    for name in sites:
        if secret and not (folder / name / _SHARED).exists():
            _write(folder / name / _SHARED, f"{secret}\n".encode())
        key = ec.generate_private_key(ec.SECP384R1())
        _write(folder / name / AUTHORITY, authority)
        _write(folder / name / f"{name}.key", key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        _write(server / "sites" / f"{name}.pub", key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    for public in (server / "sites").glob("*.pub"):
        for own in folder.glob(f"*/{AUTHORITY}"):
            ours = own.parent != server and own.read_bytes() == authority
            if ours and not (peer := own.parent / _PEERS / public.name).exists():
                _write(peer, public.read_bytes())


def public_keys(folder: Path) -> dict[str, ec.EllipticCurvePublicKey]:
    """The sites that a server admits."""
    for name in (CERTIFICATE, SERVER_KEY):
        require((folder / name).is_file(), f"--keys: {folder} has no {name}. Give the server folder of fedcv keys.")
    files = sorted((folder / "sites").glob("[!.]*.pub"), key=lambda path: natural_key(path.stem))
    require(files, f"--keys: {folder / 'sites'} has no NAME.pub, so no site could join.")
    check_names([path.stem for path in files])
    keys: dict[str, ec.EllipticCurvePublicKey] = {}
    for path in files:
        key = _load(path, public=True)
        assert isinstance(key, ec.EllipticCurvePublicKey)
        require(key not in keys.values(), f"{path} is the key of another site too. Each needs its own.")
        keys[path.stem] = key
    return keys


def private_key(folder: Path) -> tuple[str, ec.EllipticCurvePrivateKey]:
    """A site's name and key."""
    files = [path for path in folder.glob("[!.]*.key") if path.name != SERVER_KEY]
    require(
        len(files) == 1 and (folder / AUTHORITY).is_file(),
        f"--keys: {folder} must hold {AUTHORITY} and one NAME.key. Give this site's folder of fedcv keys.",
    )
    key = _load(files[0], public=False)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return files[0].stem, key


def shared_secret(folder: Path) -> str | None:
    """What a site shares with the other sites, and not with the server."""
    return (read_text(folder / _SHARED).strip() or None) if (folder / _SHARED).is_file() else None


class SiteIdentity:
    """Signs with a site's key, and trusts the keys in its folder of peers. The server has none of their private halves.

    A proof is a hash of the signer's key in 8 bytes, the signature's length, and the signature.
    """

    def __init__(self, key: ec.EllipticCurvePrivateKey, folder: Path) -> None:
        files = list((folder / _PEERS).glob("[!.]*.pub"))
        peers: list[Any] = [key.public_key(), *(_load(path, public=True) for path in files)]
        self._key, self._peers = key, {_short_hash(peer): peer for peer in peers}

    def lack_of_peers(self) -> Refusal | None:
        reason = (
            f"A secure sum needs other sites, and their public keys as {_PEERS}/NAME.pub among this site's keys. "
            "Get them from those sites, or from whoever made the keys, and not from the server. Without a secure sum, "
            "the server would see each site's own replies"
        )
        return Refusal.of(reason, SINGLE_REPLIES) if len(self._peers) == 1 else None

    def sign(self, content: bytes) -> bytes:
        signature = self._key.sign(content, ec.ECDSA(hashes.SHA384()))
        proof = _short_hash(self._key.public_key()) + bytes([len(signature)]) + signature
        require(len(proof) <= 128, "A secure sum needs a site's key to have at most 384 bits.")
        return proof

    def verify(self, proof: bytes, content: bytes) -> bytes | None:
        try:
            self._peers[proof[:8]].verify(proof[9 : 9 + proof[8]], content, ec.ECDSA(hashes.SHA384()))
        except (KeyError, IndexError, InvalidSignature):
            return None
        return proof[:8]


def _short_hash(key: ec.EllipticCurvePublicKey) -> bytes:
    return hashlib.sha256(key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)).digest()[:8]


def open_key(name: str) -> ec.EllipticCurvePrivateKey:
    """For a plain connection, where Flower still wants a key. Anyone can derive it, so it only tells sites apart."""
    return ec.derive_private_key(int.from_bytes(hashlib.sha256(name.encode()).digest()), ec.SECP384R1())


def _load(path: Path, public: bool) -> object:
    text = read_text(path).strip().encode()
    try:
        key = serialization.load_ssh_public_key(text) if public else serialization.load_ssh_private_key(text, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey | ec.EllipticCurvePrivateKey):
        raise FedCVError(f"{path} is not an ECDSA key without a passphrase, as ssh-keygen -t ecdsa -b 384 -N '' makes.")
    return key


def _certify(folder: Path, hosts: Sequence[str]) -> None:
    """The authority's own key is thrown away, so it can sign for no other server."""
    names = x509.SubjectAlternativeName([_host_name(host) for host in hosts])
    authority_key, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, subject = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedcv {n}")]) for n in ("CA", "server"))
    now = datetime.datetime.now(datetime.UTC)

    def sign(owner: x509.Name, owned: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        validity = now - datetime.timedelta(days=1), now + _VALID
        builder = x509.CertificateBuilder(issuer, owner, owned.public_key(), x509.random_serial_number(), *validity)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(owned.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    _write(folder / AUTHORITY, sign(issuer, authority_key, x509.BasicConstraints(True, 0), signs_certificates))
    _write(folder / CERTIFICATE, sign(subject, key, names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])))
    _write(folder / SERVER_KEY, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        require(re.fullmatch(r"[A-Za-z0-9._-]+", host), f"--host: {host} is not a name or an address. Give no port.")
        return x509.DNSName(host)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o600 if path.suffix in (".key", ".secret") else 0o644
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
