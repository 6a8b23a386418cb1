"""Engines that a GPU found wrong after they were published."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from farm.compat.failures import claims
from farm.errors import IntegrityError
from farm.records import Check, CheckRecord, Entry
from farm.store import layout
from farm.store.signing import Keys
from farm.store.store import Store


def failed_entries(store: Store, entries: Iterable[Entry], keys: Keys) -> list[Entry]:
    """The entries with a failed check, but for those that passed on that CC under other settings."""

    def failure(key: str) -> CheckRecord | None:
        with suppress(IntegrityError):
            record = store.get_record(CheckRecord, key)
            if record and record.failure and f"/{record.engine}/" in key and keys.is_trusted(record):
                return record
        return None

    entries, failed = list(entries), defaultdict[str, list[Check]](list)
    listed = store.records_in(layout.CHECKS, (entry.sha256 for entry in entries))
    with ThreadPoolExecutor(16) as pool:
        for record in filter(None, pool.map(failure, (info.key for info in listed))):
            failed[record.engine].append(record.check)
    return [entry for entry in entries if any(stands(each, entry) for each in failed[entry.sha256])]


def stands(failure: Check, entry: Entry) -> bool:
    """Whether a failure of its engine condemns an entry. Only checks by the first rule lack `inputs`."""
    passes = (check for check in entry.checks if check.level == "compared" and check.key != failure.key)
    passes = (check for check in passes if check.inputs or not failure.inputs)
    there = (failure.cc, failure.version)
    return claims(entry, failure) and all((check.cc, check.version) != there for check in passes)
