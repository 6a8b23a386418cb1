"""What becomes of the checks that the first release made."""

import pytest

from farm.driver.check_results import CheckResults
from farm.records import Check, CheckRecord, Manifest, Verification
from farm.store.failed_checks import stands
from farm.store.signing import Keys
from farm.store.store import open_store
from farm.store.task_cache import TaskCache
from farm.worker.check import check_basis, check_key
from tests.support.releases import make_entry


@pytest.fixture
def entry():
    return make_entry(open_store(None), source={"address": "m.onnx", "sha256": "4" * 64})


def record(entry, rule=None, failure=None, **fields):
    version = entry.built_for.version
    key = check_key(check_basis(entry, rule=rule), "RTX 4090", version)
    check = Check(key=key, cc="8.9", gpu="RTX 4090", version=version, **{"level": "compared"} | fields)
    return CheckRecord(engine=entry.sha256, check=check, failure=failure)


def results(*records):
    found = CheckResults(TaskCache(open_store(None), Keys()))
    found.learn(records)
    return found


def stricter(entry):
    return entry.model_copy(update={"verify": Verification(rtol=1e-9)})


def test_it_keeps_its_level_until_the_settings_change_and_is_still_repeated(entry):
    checks = results(old := record(entry, rule=1))
    assert checks.applied(entry).checks == (old.check,)
    assert checks.applied(stricter(entry)).checks[0].level == "loaded"
    assert checks.is_open(entry)
    checks.learn([record(entry, level="loaded")])
    assert checks.applied(entry).checks == (old.check,)
    checks.learn([new := record(entry, inputs="synthetic")])
    assert checks.applied(entry).checks == (new.check,) and not checks.is_open(entry)


def test_it_clears_a_failure_under_other_settings(entry):
    assert not results(record(stricter(entry), 1, "Wrong."), record(entry, 1)).failures(entry)


@pytest.mark.parametrize("fields", [{"inputs": "synthetic"}, {"level": "loaded"}])
def test_it_does_not_outweigh_a_failure_by_todays_rule(entry, fields):
    failure = record(entry, failure="Wrong.", **fields)
    checks = results(record(entry, 1), failure)
    published = checks.applied(entry)
    assert not checks.without_failures(Manifest(engines=(published,)), [entry]).engines
    assert stands(failure.check, published) or "inputs" not in fields
