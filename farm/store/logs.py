"""Finding the logs that builds and checks left."""

import re
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

from farm.errors import BadInput, IntegrityError
from farm.records import Blob, Digest, Record, Value
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.store import Store
from farm.util.hashing import hash_bytes
from farm.util.masking import MASK, mask

_NOTICE = b"This log is in the private part of the store. To read it, use trt-farm 0.3 or later.\n"
_WHO_MAY_READ = "Logs are private. Reading them takes a builder's rights on the store (docs/store.md)."
# A build's log begins with its toolchain, and then its variables and command as a shell would take them.
_VARIABLES = re.compile(r"""# .*\n\$ ((?:\w+=(?:"'"|'[^']*'|[^\s'"\\])* )+)""")


class LogRefused(BadInput, IntegrityError):
    """The reader has no right to a log. A report then goes without it, as it does for a damaged one."""


class LogRecord(Record):
    """Where the log of a key's last build is, or with `engine` that of a check of that engine.

    The log is `private_log`, or `log` in a record from before 0.3. The gc and fsck of those releases
    require `log` to be a public blob, so later records name a notice there.
    """

    key: str
    status: str
    log: Blob
    private_log: Blob | None = None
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
    private: bool = False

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
    """Record the private blob that a worker uploaded as its log, so that `farm logs` finds it."""
    notice = Blob(sha256=hash_bytes(_NOTICE), size=len(_NOTICE))
    # Some servers limit how often one key may be written.
    if store.missing([notice]):
        store.put_bytes(_NOTICE)
    record = LogRecord(
        key=key,
        status=status,
        log=notice,
        private_log=log,
        precision=precision,
        targets=targets,
        engine=engine,
    )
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
            log=record.private_log or record.log,
            precision=record.precision,
            targets=record.targets,
            engine=record.engine,
            private=record.private_log is not None,
        )

    try:
        listed = [info for info in store.records(layout.LOGS) if wanted(*named(info))]
    except BadInput as error:
        raise LogRefused(f"{error}\n{_WHO_MAY_READ}") from error
    with ThreadPoolExecutor(16) as pool:
        found = [log for log in pool.map(read, listed) if log]
    return sorted(found, key=lambda log: (log.failed, log.failed or not log.engine, log.time), reverse=True)


def log_text(store: Store, log: BuildLog) -> str:
    try:
        text = store.get_bytes(log.log.sha256, private=log.private).decode(errors="replace")
    except IntegrityError as error:
        raise IntegrityError(f'The log of "{log.model}" cannot be read: {error}') from error
    except BadInput as error:
        raise LogRefused(f'The log of "{log.model}" cannot be read: {error}\n{_WHO_MAY_READ}') from error
    return text if log.private else _masked(text)


def _masked(text: str) -> str:
    """Before 0.3, a log was stored with the values of `builder.env`, which its heading tells."""
    heading = _VARIABLES.match(text)
    if heading is None:
        return text
    variables = [word.partition("=")[::2] for word in shlex.split(heading[1])]
    names = "".join(f"{name}={MASK} " for name, _ in variables)
    return text[: heading.start(1)] + names + mask(text[heading.end() :], variables)
