"""What every worker of one run is told."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from farm.errors import BadInput
from farm.store import layout
from farm.store.backends.retry import PATIENCE, RetryingBackend, briefly
from farm.store.store import Store, open_backend
from farm.util.masking import mask
from farm.worker.options import RunOptions


@dataclass(frozen=True)
class RunSettings:
    """The store, options and secrets of one run, as they go from its driver to its workers.

    `lease_key` names an object that the driver wrote: a node that sees it has the same store.
    `store_settings` are the driver's S3 endpoint and region, for nodes that have none, and `patience`
    is how long it waits out an outage. With `diagnose`, nodes also try a write.
    """

    store: str
    options: RunOptions = field(default_factory=RunOptions)
    lease_key: str | None = None
    store_settings: Mapping[str, str] = field(default_factory=dict)
    patience: str | None = field(default_factory=lambda: os.environ.get(PATIENCE))
    diagnose: bool = False
    timing_caches: bool = True
    token: str | None = field(default=None, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    def open_store(self) -> Store:
        """The run's store, which waits out an outage."""
        backend = RetryingBackend(open_backend(self.store), self.patience)
        return Store(backend, single_writer=self.options.single_writer)

    @contextmanager
    def driving(self, opened: Store) -> Iterator[Store]:
        """`open_store` for a driver, where Ctrl-C also ends the waiting."""
        backend = RetryingBackend(opened.backend, self.patience)
        with backend.interruptible():
            yield Store(backend, single_writer=self.options.single_writer)

    def try_store(self, *, patient: bool = False) -> None:
        """Raise unless this machine reaches the run's store. Only a `patient` try takes more than seconds."""
        if not (key := self.lease_key):
            return
        backend = self.open_store().backend if patient else open_backend(self.store)

        def reach() -> None:
            if backend.stat(key) is None:
                raise BadInput("it has another store at that address")
            if self.diagnose:
                probe = f"{layout.PROBES}{uuid.uuid4().hex}"
                backend.write(probe, b"")
                backend.delete(probe)

        if patient:
            reach()
        else:
            briefly(reach, self.store)

    def redacted(self, text: str, variables: Iterable[tuple[str, str]] = ()) -> str:
        """`text` without the run's secrets, or the values of a task's own `variables`."""
        return mask(text, [("HF_TOKEN", self.token or ""), *self.environment.items(), *variables])

    def adopt_store_settings(self) -> None:
        if self.store_settings:
            from farm.store.backends.s3_client import adopt_settings

            adopt_settings(self.store_settings)
