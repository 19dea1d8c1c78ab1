"""The files that secure a deployment: the server's TLS certificate, and a certified key for each site.

A server's folder has server.crt, server.key and sites/NAME.pub. A site's has ca.crt, NAME.key and authority.pub. The
authority's has the key that certifies sites. The server passes their certificates on, and cannot make one.
"""

import datetime
import hashlib
import ipaddress
import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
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

TLS_AUTHORITY, CERTIFICATE, SERVER_KEY = "ca.crt", "server.crt", "server.key"
AUTHORITY, TRUSTED = "authority", "authority.pub"
_PEERS, _SHARED, _SIGNER = "peers", "shared.secret", "signing.secret"
_FOR_EVERY_SITE = (TLS_AUTHORITY, TRUSTED, _SHARED)
_VALID = datetime.timedelta(days=825)


def check_names(sites: Sequence[str]) -> None:
    for name in sites:
        require(
            re.fullmatch(r"\w[\w.-]{0,63}", name) and name.casefold() != "server",
            f"{name!r} cannot be a site's name. Use up to 64 letters, digits, dots and dashes, but not server.",
        )
    require(len({name.casefold() for name in sites}) == len(sites), "A site is named twice.")


def make_keys(folder: Path, hosts: Sequence[str], sites: Sequence[str]) -> list[str]:
    """Write folder/server, folder/authority, and folder/NAME for each site. No key is ever replaced.

    A site that has made its own key has handed over folder/NAME/NAME.pub.

    Returns:
        The sites whose keys are older than the authority. They are certified now, and each needs ``TRUSTED`` once.
    """
    check_names(sites)
    server, authority = folder / "server", folder / AUTHORITY
    clash = AUTHORITY in map(str.casefold, sites) or any(authority.glob("*.key"))
    require(not clash, f"{authority} is for the key that certifies sites, and cannot be a site's folder.")
    for name in sites:
        taken = (server / "sites" / f"{name}.pub").exists() or (folder / name / f"{name}.key").exists()
        require(not taken, f"{folder} already has a key for {name}. Delete it and its .pub file to make another.")
    handed = {name: _load(path, public=True) for name in sites if (path := folder / name / f"{name}.pub").exists()}
    if (authority / _SIGNER).exists() or (server / SERVER_KEY).exists():
        require(not hosts, f"{server} already has a certificate. Leave out --host to add sites.")
    else:
        require(hosts, "--host is not set: give the names or addresses by which the sites will reach the server.")
        for path in (server / CERTIFICATE, *(folder / name / TLS_AUTHORITY for name in ("server", AUTHORITY, *sites))):
            require(not path.exists(), f"The keys would replace your {path}. Choose another folder.")
        _certify(server, hosts)
        _write(authority / _SHARED, f"{secrets.token_hex(32)}\n".encode())
    earlier = [] if (authority / _SIGNER).exists() else _found_authority(folder)
    signer = _load(authority / _SIGNER, public=False)
    common = {path.name: path.read_bytes() for path in authority.iterdir() if path.name in _FOR_EVERY_SITE}
    for path in (folder / name / file for name in sites for file in common):
        require(not path.exists() or path.read_bytes() == common[path.name], f"The keys would replace your {path}.")
    for name in sites:
        for file, content in common.items():
            _write(folder / name / file, content)
        public = handed.get(name) or _new_key(folder / name / f"{name}.key").public_key()
        _write(server / "sites" / f"{name}.pub", _certificate(signer, name, public))
    return earlier


def _found_authority(folder: Path) -> list[str]:
    """Make the authority's folder, certify the sites that the server already has, and return those."""
    server, authority = folder / "server", folder / AUTHORITY
    earlier = public_keys(server)
    require(
        not certificates(server),
        f"Adding a site takes {authority}, with the key that has certified the others. Put it back there.",
    )
    _write(authority / TLS_AUTHORITY, (server / TLS_AUTHORITY).read_bytes())
    if secret := next(filter(None, map(shared_secret, sorted(folder.iterdir()))), None):
        _write(authority / _SHARED, f"{secret}\n".encode())
    signer = _new_key(authority / _SIGNER)
    for name in (AUTHORITY, *earlier):
        _write(folder / name / TRUSTED, signer.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    for name, key in earlier.items():
        _write(server / "sites" / f"{name}.pub", _certificate(signer, name, key))
    return list(earlier)


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    _write(path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    return key


def _certificate(signer: ec.EllipticCurvePrivateKey, name: str, key: ec.EllipticCurvePublicKey) -> bytes:
    """In OpenSSH's format, with the site's name as its id. It does not expire."""
    builder = serialization.SSHCertificateBuilder().type(serialization.SSHCertificateType.USER).public_key(key)
    builder = builder.key_id(name.encode()).valid_principals([name.encode()]).valid_after(0).valid_before(2**64 - 1)
    return builder.sign(signer).public_bytes() + b"\n"


def public_keys(folder: Path, skip: Callable[[FedCVError], None] | None = None) -> dict[str, ec.EllipticCurvePublicKey]:
    """The sites that a server admits. With ``skip``, a bad file is reported to that, and the others count."""
    for name in (CERTIFICATE, SERVER_KEY):
        require((folder / name).is_file(), f"--keys: {folder} has no {name}. Give the server folder of fedcv keys.")
    keys: dict[str, ec.EllipticCurvePublicKey] = {}
    for path in site_files(folder):
        try:
            check_names([*keys, path.stem])
            key = _load(path, public=True)
            require(key not in keys.values(), f"{path} is the key of another site too. Each needs its own.")
            keys[path.stem] = key
        except FedCVError as error:
            if skip is None:
                raise
            skip(error)
    return keys


def certificates(folder: Path) -> list[str]:
    """What a server passes on to the sites, so that they know each other's keys."""
    found = []
    for path in site_files(folder):
        with suppress(FedCVError, OSError):  # public_keys reports it
            found.append(read_text(path).strip())
    return [text for text in found if text.partition(" ")[0].endswith("-cert-v01@openssh.com")]


def site_files(folder: Path) -> list[Path]:
    return sorted((folder / "sites").glob("[!.]*.pub"), key=lambda path: natural_key(path.stem))


def private_key(folder: Path) -> tuple[str, ec.EllipticCurvePrivateKey]:
    """A site's name and key."""
    files = [path for path in folder.glob("[!.]*.key") if path.name != SERVER_KEY]
    require(
        len(files) == 1 and (folder / TLS_AUTHORITY).is_file(),
        f"--keys: {folder} must hold {TLS_AUTHORITY} and one NAME.key. Give this site's folder of fedcv keys.",
    )
    return files[0].stem, _load(files[0], public=False)


def secret_of(key: ec.EllipticCurvePrivateKey) -> str:
    """A lasting secret of a site's own, which is the same in whichever folder it runs."""
    return hashlib.sha256(f"fedcv site secret {key.private_numbers().private_value}".encode()).hexdigest()


def shared_secret(folder: Path) -> str | None:
    """What a site shares with the other sites, and not with the server."""
    return (read_text(folder / _SHARED).strip() or None) if (folder / _SHARED).is_file() else None


class SiteIdentity:
    """Signs with a site's key. It trusts the keys that its authority has certified, and any in its folder of peers.

    A proof is a hash of the signer's key in 8 bytes, the signature's length, and the signature.
    """

    def __init__(self, folder: Path) -> None:
        name, self._key = private_key(folder)
        self._authority = _load(folder / TRUSTED, public=True) if (folder / TRUSTED).exists() else None
        peers = [(path.stem, _load(path, public=True)) for path in (folder / _PEERS).glob("[!.]*.pub")]
        self._own = {_short_hash(key): (site, key) for site, key in (*peers, (name, self._key.public_key()))}
        self._peers = dict(self._own)

    def meet(self, certificates: Iterable[str]) -> None:
        """Take a run's sites from the server. Those that this site's authority has not certified are ignored."""
        self._peers = dict(self._own)
        for text in certificates:
            with suppress(ValueError, UnsupportedAlgorithm, InvalidSignature):
                found: Any = serialization.load_ssh_public_identity(text.encode())
                if isinstance(found, serialization.SSHCertificate) and found.signature_key() == self._authority:
                    found.verify_cert_signature()
                    self._peers[_short_hash(found.public_key())] = found.key_id.decode(), found.public_key()

    def lack_of_peers(self) -> Refusal | None:
        reason = (
            f"A secure sum needs to know the other sites, by {TRUSTED} among this site's keys. Get it from whoever "
            "made the keys, and not from the server. Without a secure sum, the server would see each site's own replies"
        )
        return Refusal.of(reason, SINGLE_REPLIES) if self._authority is None and len(self._own) == 1 else None

    def sign(self, content: bytes) -> bytes:
        signature = self._key.sign(content, ec.ECDSA(hashes.SHA384()))
        proof = _short_hash(self._key.public_key()) + bytes([len(signature)]) + signature
        require(len(proof) <= 128, "A secure sum needs a site's key to have at most 384 bits.")
        return proof

    def verify(self, proof: bytes, content: bytes) -> bytes | None:
        """The signer's name. So a site that has had several keys still counts once."""
        try:
            name, key = self._peers[proof[:8]]
            key.verify(proof[9 : 9 + proof[8]], content, ec.ECDSA(hashes.SHA384()))
        except (KeyError, IndexError, InvalidSignature):
            return None
        return name.encode()


def _short_hash(key: Any) -> bytes:
    return hashlib.sha256(key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)).digest()[:8]


def open_key(name: str) -> ec.EllipticCurvePrivateKey:
    """For a plain connection, where Flower still wants a key. Anyone can derive it, so it only tells sites apart."""
    return ec.derive_private_key(int.from_bytes(hashlib.sha256(name.encode()).digest()), ec.SECP384R1())


def _load(path: Path, public: bool) -> Any:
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
    _write(folder / TLS_AUTHORITY, sign(issuer, authority_key, x509.BasicConstraints(True, 0), signs_certificates))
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
