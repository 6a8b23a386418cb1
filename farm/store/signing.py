"""Ed25519 signatures on steps, build records and check records."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from farm.errors import BadInput
from farm.records import Signature, Signed
from farm.util.hashing import canonical, hash_bytes
from farm.util.text import read_text

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

S = TypeVar("S", bound=Signed)
KeyPath = str | os.PathLike[str]
Trusted = KeyPath | Iterable[KeyPath] | None
_MAX_KEY_BYTES = 1 << 16


def key_id(key: "Ed25519PublicKey") -> str:
    return hash_bytes(key.public_bytes_raw())[:32]


def _message(record: Signed) -> bytes:
    """What is signed: the kind of record and the fields that it was written with.

    Defaults are left out, so that a field added by a later release does not void old signatures.
    """
    fields = record.model_dump(mode="json", exclude={"signatures"}, exclude_unset=True)
    return f"trt-farm {type(record).__name__}\n".encode() + canonical(fields)


@dataclass(frozen=True)
class Keys:
    """The key to sign with, if any, and the keys to trust. With none, every record is trusted."""

    signer: "Ed25519PrivateKey | None" = None
    trusted: tuple["Ed25519PublicKey", ...] = ()

    def sign(self, record: S) -> S:
        if self.signer is None:
            return record
        complete = type(record).model_validate(record.to_json())
        signed = base64.b64encode(self.signer.sign(_message(complete))).decode()
        signature = Signature(key=key_id(self.signer.public_key()), signature=signed)
        return complete.model_copy(update={"signatures": (signature,)})

    def is_trusted(self, record: Signed) -> bool:
        if not self.trusted:
            return True
        from cryptography.exceptions import InvalidSignature

        keys = {key_id(key): key for key in self.trusted}
        for signature in record.signatures:
            try:
                keys[signature.key].verify(base64.b64decode(signature.signature), _message(record))
            except (KeyError, InvalidSignature, ValueError):
                continue
            return True
        return False


def load_keys(sign_key: KeyPath | None = None, trust: Trusted = None) -> Keys:
    """Read key files. `trust` defaults to the paths in `FARM_TRUST`; a signer also trusts itself."""
    paths = [trust] if isinstance(trust, str | os.PathLike) else list(trust or ())
    paths = paths or [path for path in os.environ.get("FARM_TRUST", "").split(os.pathsep) if path]
    trusted = [_public_key(Path(path).expanduser()) for path in paths]
    if sign_key is None:
        return Keys(None, tuple(trusted))
    signer = _private_key(Path(sign_key).expanduser())
    return Keys(signer, (*trusted, signer.public_key()))


def public_texts(keys: Keys) -> tuple[str, ...]:
    """The trusted keys as text, for a record that has to outlast their files."""
    return tuple(sorted(key.public_bytes_raw().hex() for key in keys.trusted))


def trusting(texts: Iterable[str]) -> Keys:
    """The keys that `public_texts` gave."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    return Keys(None, tuple(Ed25519PublicKey.from_public_bytes(bytes.fromhex(text)) for text in texts))


def write_key_pair(path: Path) -> str:
    """Write a new private key to `path` and its public half to `path.pub`, and return the key's id."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import (
        Encoding,
        NoEncryption,
        PrivateFormat,
        PublicFormat,
    )

    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    written: list[Path] = []
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for place, data, mode in ((path, private, 0o600), (Path(f"{path}.pub"), public, 0o644)):
            if os.path.lexists(place):
                raise BadInput(f"{place}: exists, and a key is never overwritten. Choose another path.")
            with open(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                written.append(place)
                file.write(data)
        written.clear()
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}. Choose another path.") from error
    finally:
        for half_done in written:
            half_done.unlink()
    return key_id(key.public_key())


def _public_key(path: Path) -> "Ed25519PublicKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    try:
        key = load_pem_public_key(read_text(path, limit=_MAX_KEY_BYTES).encode())
    except ValueError:
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise BadInput(f"{path}: is not an Ed25519 public key. Give the .pub file that farm keygen wrote.")
    return key


def _private_key(path: Path) -> "Ed25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        key = load_pem_private_key(read_text(path, limit=_MAX_KEY_BYTES).encode(), password=None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise BadInput(f"{path}: is not an unencrypted Ed25519 private key. Make one:  farm keygen PATH")
    return key
