"""Finding the logs that builds and checks left."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

from farm.errors import IntegrityError
from farm.records import Blob, Digest, Record, Value
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.store import Store


class LogRecord(Record):
    """Where the log of a key's last build is, or with `engine` that of a check of that engine."""

    key: str
    status: str
    log: Blob
    precision: str = ""
    targets: tuple[str, ...] = ()
    engine: Digest | None = None


class BuildLog(Value):
    """The log of the last build with one key or, where `engine` is set, of a check of that engine."""

    model: str
    key: str
    status: str
    time: str
    log: Blob
    precision: str
    targets: tuple[str, ...]
    engine: str | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "check failed")


def note_log(
    store: Store,
    model: str,
    key: str,
    status: str,
    log: Blob,
    precision: str,
    targets: tuple[str, ...],
    engine: str | None = None,
) -> None:
    """Record where the log that a worker uploaded is, so that `farm logs` finds it."""
    record = LogRecord(key=key, status=status, log=log, precision=precision, targets=targets, engine=engine)
    store.backend.write(layout.log_key(model, key), record.encode())


def named(info: ObjectInfo) -> tuple[str, str]:
    """The model and the build's key in the name of a log record."""
    model, _, key = info.key.removeprefix(layout.LOGS).removesuffix(".json").rpartition("/")
    return model, key


def find_logs(store: Store, wanted: Callable[[str, str], bool] = lambda model, key: True) -> list[BuildLog]:
    """The logs whose model and key are `wanted`: failures, then builds, then checks, each newest first."""

    def read(info: ObjectInfo) -> BuildLog | None:
        record = store.get_record(LogRecord, info.key)
        if record is None:
            return None
        model, key = named(info)
        time = datetime.fromtimestamp(info.modified, timezone.utc).isoformat(timespec="microseconds")
        return BuildLog(
            model=model,
            key=key,
            status=record.status,
            time=time,
            log=record.log,
            precision=record.precision,
            targets=record.targets,
            engine=record.engine,
        )

    listed = [info for info in store.records(layout.LOGS) if wanted(*named(info))]
    with ThreadPoolExecutor(16) as pool:
        found = [log for log in pool.map(read, listed) if log]
    return sorted(found, key=lambda log: (log.failed, log.failed or not log.engine, log.time), reverse=True)


def log_text(store: Store, log: BuildLog) -> str:
    try:
        return store.get_bytes(log.log.sha256).decode(errors="replace")
    except IntegrityError as error:
        raise IntegrityError(f'The log of "{log.model}" cannot be read: {error}') from error
