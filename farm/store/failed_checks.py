"""Engines that a GPU found wrong after they were published."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from farm.errors import IntegrityError
from farm.records import Check, CheckRecord, Entry
from farm.store import layout
from farm.store.signing import Keys
from farm.store.store import Store


def failed_entries(store: Store, entries: Iterable[Entry], keys: Keys) -> list[Entry]:
    """The entries with a failed check, but for those that passed on that CC under other settings."""

    def failures(engine: str) -> list[Check]:
        found = []
        for info in store.records(f"{layout.CHECKS}{engine}/"):
            with suppress(IntegrityError):
                record = store.get_record(CheckRecord, info.key)
                if record and record.failure and record.engine == engine and keys.is_trusted(record):
                    found.append(record.check)
        return found

    entries = list(entries)
    engines = list({entry.sha256 for entry in entries})
    with ThreadPoolExecutor(16) as pool:
        failed = dict(zip(engines, pool.map(failures, engines), strict=True))
    return [entry for entry in entries if any(stands(each, entry) for each in failed[entry.sha256])]


def stands(failure: Check, entry: Entry) -> bool:
    """Whether a failure of its engine condemns an entry."""
    passes = (check for check in entry.checks if check.level == "compared" and check.key != failure.key)
    return all(check.cc != failure.cc for check in passes)
