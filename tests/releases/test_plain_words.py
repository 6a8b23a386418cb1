"""ls, promote, pull and the report say how far engines have been checked."""

from pathlib import Path

import pytest

import farm
from farm.checks.narrowing import only_for
from farm.records import Analysis, Check, Deviation
from tests.support.cli import farm_cli
from tests.support.releases import make_entry, publish


@pytest.fixture(autouse=True)
def release(store, monkeypatch):
    def compared(inputs):
        return (Check(key="k", cc="8.9", gpu="L4", version="1.7.1.116", level="compared", inputs=inputs),)

    monkeypatch.setenv("FARM_STORE", store.url)
    errors = {"y": Deviation(max_abs=1, max_rel=0.002)}
    analysis = Analysis(key="a", inputs="synthetic", errors=errors, kept_fp32=("n",), judged_on=9)
    wide = make_entry(
        store, b"3", model="seeded", checks=compared("synthetic"), built_for={"cc": ("8.6", "8.9")}
    )
    publish(
        store,
        make_entry(store, b"1", model="unrun", analysis=analysis),
        make_entry(store, b"2", model="real", checks=compared("samples")),
        only_for(wide, wide.built_for.model_copy(update={"cc": ("8.9",)})),
    )


@pytest.mark.parametrize("command", ["ls", "promote latest prod", "pull all --target t"])
def test_each_command_counts_the_engines_by_their_checks(command):
    said = " ".join(farm_cli(*command.split()).out.split())
    assert "1 of 3 engines has never run on a GPU." in said
    assert "1 of 3 engines was checked on a GPU with synthetic inputs only." in said
    assert "1 of 3 engines was checked on a GPU with real inputs." in said
    counts = farm_cli(*command.split(), "--json").json["checks"]
    assert [counts[name] for name in ("engines", "never_run", "synthetic", "samples")] == [3, 1, 1, 1]


def test_a_pull_speaks_only_of_what_it_pulled():
    assert farm.pull("unrun", target="t").checks == farm.CheckSummary(engines=1, never_run=1)


def test_the_report_and_ls_show_the_analysis_the_inputs_and_what_a_failure_left():
    farm_cli("report", "--out", "report.html")
    page, left = Path("report.html").read_text(), "a failed check left it only CC 8.9"
    assert "0.20% off at most on 9 synthetic inputs, 1 node kept in fp32" in page
    assert "L4: </span>real inputs" in page and "L4: </span>synthetic inputs" in page
    assert left in page and left in farm_cli("ls").out
