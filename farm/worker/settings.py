"""What every worker of one run is told."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.builder.env_file import redact
from farm.store.backends.retry import RetryingBackend
from farm.store.store import Store, open_backend
from farm.worker.options import RunOptions

_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD")


@dataclass(frozen=True)
class RunSettings:
    """The store, options and secrets of one run, as they go from its driver to its workers.

    `witness` is an object that the driver wrote, by which a node can tell that it sees the same
    store. `store_settings` are the driver's S3 endpoint and region, for nodes that have none.
    """

    store: str
    options: RunOptions = field(default_factory=RunOptions)
    witness: str | None = None
    store_settings: Mapping[str, str] = field(default_factory=dict)
    timing_caches: bool = True
    token: str | None = field(default=None, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    def open_store(self, opened: Store | None = None) -> Store:
        """The run's store, which waits out an outage. The driver has `opened` it already."""
        backend = opened.backend if opened else open_backend(self.store)
        return Store(RetryingBackend(backend), single_writer=self.options.single_writer)

    def redacted(self, text: str) -> str:
        own = (value for name, value in os.environ.items() if any(word in name for word in _SECRET_WORDS))
        return redact(text, [self.token or "", *self.environment.values(), *(v for v in own if len(v) >= 16)])

    def adopt_store_settings(self) -> None:
        if self.store_settings:
            from farm.store.backends.s3_client import adopt_settings

            adopt_settings(self.store_settings)
