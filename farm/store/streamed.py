"""Reading a small blob so that a slow link shows its progress."""

from contextlib import suppress

from farm.errors import StoreUnavailable
from farm.records import MAX_RECORD_BYTES
from farm.store import layout
from farm.store.store import Store
from farm.util.hashing import hash_bytes


def stream_bytes(store: Store, digest: str) -> bytes:
    """A small blob, checked. If its stream goes wrong, `get_bytes` tries again and names the fault."""
    data = bytearray()
    with suppress(FileNotFoundError, StoreUnavailable):
        for piece in store.backend.stream(layout.blob_key(digest)):
            data += piece
            if len(data) > MAX_RECORD_BYTES:
                break
    return bytes(data) if hash_bytes(bytes(data)) == digest else store.get_bytes(digest)
