"""Which checks count for an entry, and whether a failure stands."""

import pytest

from farm.checks.due import judged_on
from farm.checks.faults import Faults
from farm.checks.keys import check_basis, check_key
from farm.checks.verdicts import Verdicts
from farm.records import Check, CheckRecord, Manifest, Verification
from farm.store.signing import Keys
from farm.store.store import open_store
from farm.store.task_cache import TaskCache
from farm.util.hashing import hash_value
from tests.support.releases import make_entry


@pytest.fixture
def entry():
    return make_entry(open_store(None), source={"address": "m.onnx", "sha256": "4" * 64})


def record(entry, rule=None, failure=None, on_samples=False, **fields):
    """With a `rule`, the key is made as a release with that rule made it."""
    version, verify = entry.built_for.version, entry.verify or Verification()
    stored = hash_value(
        [entry.source.sha256, entry.precision, verify.samples, verify.atol, verify.rtol, rule]
    )
    key = check_key(stored if rule else check_basis(entry), "RTX 4090", version)
    check = Check(key=key, cc="8.9", gpu="RTX 4090", version=version, **{"level": "compared"} | fields)
    return CheckRecord(engine=entry.sha256, check=check, failure=failure, on_samples=on_samples)


def verdicts(*records):
    found = Verdicts(TaskCache(open_store(None), Keys()), ())
    found.learn(records)
    return found


def is_judged(entry, checks):
    return bool(judged_on(entry, checks, with_graph=True, insist=False))


def stricter(entry):
    return entry.model_copy(update={"verify": Verification(rtol=1e-9)})


def test_a_pass_by_an_earlier_rule_keeps_its_level_until_the_settings_change_and_is_repeated(entry):
    checks = verdicts(old := record(entry, rule=1))
    assert checks.applied(entry).checks == (old.check,)
    assert checks.applied(stricter(entry)).checks[0].level == "loaded"
    assert not is_judged(entry, checks)
    checks.learn([record(entry, level="loaded")])
    assert checks.applied(entry).checks == (old.check,)
    checks.learn([new := record(entry, inputs="synthetic")])
    assert checks.applied(entry).checks == (new.check,) and is_judged(entry, checks)


def test_a_pass_by_an_earlier_rule_clears_a_failure_under_other_settings(entry):
    assert not verdicts(record(stricter(entry), 1, "Wrong."), record(entry, 1)).failures(entry)


def test_a_failure_by_an_earlier_rule_stands_until_the_engine_passes_by_a_later_one(entry):
    failure = record(entry, 1, "Wrong.")
    assert verdicts(failure).failures(entry) == [failure]
    assert verdicts(failure, record(entry, level="loaded")).failures(entry) == [failure]
    assert verdicts(failure, record(entry)).failures(entry) == []


@pytest.mark.parametrize("fields", [{"inputs": "synthetic"}, {"level": "loaded"}])
def test_a_pass_by_an_earlier_rule_does_not_outweigh_a_failure_by_todays(entry, fields):
    checks = verdicts(record(entry, 1), record(entry, failure="Wrong.", **fields))
    manifest = Manifest(engines=(checks.applied(entry),))
    assert not Faults(checks, [entry]).taken_from(manifest).engines


@pytest.mark.parametrize("case", ["own samples", "made-up inputs", "stricter tolerance", "stricter rule"])
def test_only_a_failure_on_an_entrys_own_samples_and_tolerance_is_proof(entry, case):
    judged = stricter(entry) if case == "stricter tolerance" else entry
    checks = verdicts(record(judged, failure="Wrong.", on_samples=case != "made-up inputs"))
    if case == "stricter rule":
        entry = entry.model_copy(update={"checks": (record(entry, 1).check,)})
    faults = Faults(checks, [judged])
    assert faults.bear_on(entry)
    assert bool(faults.taken_from(Manifest(engines=(entry,)), only_proved=True).engines) == (
        case != "own samples"
    )


def test_a_check_of_the_same_bytes_says_nothing_of_an_import_that_claims_to_be_forward_compatible(entry):
    plain = entry.model_copy(update={"imported": True})
    forward = plain.model_copy(
        update={"built_for": plain.built_for.model_copy(update={"forward_compatible": True})}
    )
    for passed in (record(plain), record(plain, rule=1)):
        checks = verdicts(passed)
        assert checks.applied(plain).checks and not checks.applied(forward).checks
        assert not is_judged(forward, checks)
