"""farm report, read as a document and in a real browser."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

import farm
from farm.records import Check, Deviation, Latency
from farm.store import layout
from farm.store.logs import LogRecord
from tests.support.cli import farm_cli
from tests.support.releases import make_entry, publish

MARKUP = "</pre></title><script>document.title='ran'</script><img src=x>\"'&amp;"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
JOBS = """
models:
  det: {onnx: det.onnx}
  seg: {onnx: seg.onnx, targets: [desktop]}
targets:
  desktop: {runtime: tensorrt-rtx, cc: [8.6, 8.9]}
  l4: {runtime: tensorrt, gpu: L4}
  orin: {runtime: tensorrt, gpu: Jetson AGX Orin, external: true}
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(attrs)

    def handle_data(self, data):
        self.text += data


def log(store, model, key, status, text, written=1e9, **slots):
    record = LogRecord(key=key, status=status, log=store.put_bytes(text.encode()), **slots)
    store.backend.write(layout.log_key(model, key), record.encode())
    os.utime(store.backend.root / layout.log_key(model, key), (written, written))


@pytest.fixture
def fleet(store, monkeypatch):
    monkeypatch.setenv("FARM_STORE", store.url)
    check = Check(
        key="k",
        cc="8.9",
        gpu="NVIDIA L4",
        version="1.7.1.116",
        level="compared",
        errors={"a": Deviation(max_abs=0.004, max_rel=0.001), "b": Deviation(max_abs=0.002, max_rel=0.003)},
        latency_ms=Latency(median=1.25, p99=2.5),
    )
    publish(
        store,
        make_entry(
            store,
            b"x" * 2048,
            model="det",
            target="desktop",
            checks=(check,),
            built_for={"cc": ("8.6", "8.9")},
        ),
        make_entry(store, model="det", target="l4", stale=True),
        make_entry(store, model="seg", target="desktop"),
    )
    return store


def gaps(report):
    return [(gap.model, gap.target, gap.reason) for gap in report.gaps]


def test_the_page_shows_status_size_accuracy_and_latency(fleet):
    assert farm_cli("report", "--out", "site/index.html", "--json").json["engines"] == 3
    text = Page(Path("site/index.html").read_text(encoding="utf-8")).text
    for fact in (
        "fp16compared2.0 KiB",
        "1.25 ms (p99 2.5)",
        "error 0.004 (0.3%)",
        "not run on 8.6",
        "fp16never runstale",
        f"Manifest: {farm.ls().manifest}",
    ):
        assert fact in text


def test_what_has_not_run_is_marked_as_a_risk(fleet):
    html = Path(farm.report().path).read_text(encoding="utf-8")
    assert '<div class="alarm"><dt>Never run</dt>' in html
    assert re.findall(r'class="[a-z ]*risk">([^<.]*)', html) == [
        "2 of 3 engines have never run on a GPU",
        "not run on 8",
        "never run",
        "never run",
    ]


def test_job_files_say_which_empty_cells_are_gaps(fleet):
    assert gaps(farm.report()) == [("seg", "l4", "no engine")]
    Path("fleet.yaml").write_text(JOBS)
    expected = [("det", "orin", "no engine"), ("seg", "desktop", "no engine for CC 8.6")]
    assert gaps(farm.report(jobs="fleet.yaml")) == expected


def test_failed_builds_are_shown_until_their_slots_are_built(fleet):
    log(fleet, "seg", "a" * 64, "failed", "x" * 200_000 + "the cause", precision="fp16", targets=("l4",))
    log(fleet, "seg", "b" * 64, "built", "another slot", 2e9, precision="fp16", targets=("desktop",))
    assert gaps(farm.report()) == [("seg", "l4", "its build failed")]
    html = Path("farm-report.html").read_text(encoding="utf-8")
    assert ("the cause" in html, "another slot" in html, len(html) < 100_000) == (True, False, True)
    log(fleet, "seg", "c" * 64, "built", "mended", 2e9, precision="fp16", targets=("l4",))
    assert farm.report().failed == ()


def test_a_store_with_only_a_failure_still_has_a_report(store):
    assert "has no release" in farm_cli("report", "--store", store.url, code=2).err
    log(store, "det", "a" * 64, "failed", "unsupported operator")
    assert "unsupported operator" in Path(farm.report(store=store).path).read_text(encoding="utf-8")
    assert "cannot be written" in farm_cli("report", "--store", store.url, "--out", store.url, code=2).err


@pytest.fixture
def hostile(fleet):
    publish(fleet, make_entry(fleet, model=MARKUP, target=MARKUP, variant=MARKUP, built_for={"gpu": MARKUP}))
    log(fleet, "det", "a" * 64, "failed", f"\x1b[31m[E] {MARKUP}")
    return Path(farm.report().path).absolute()


def assert_inert(html):
    page = Page(html)
    assert not page.tags & {"script", "img"}
    assert {value for name, value in page.attributes if name in ("src", "href")} == {"data:,"}
    assert f"[E] {MARKUP}" in page.text
    assert f"{MARKUP} on desktop, l4" in page.text
    assert page.text.strip().startswith("latest · trt-farm")


def test_names_and_logs_stay_text_and_nothing_is_fetched(hostile):
    html = hostile.read_text(encoding="utf-8")
    assert_inert(html)
    assert not any(outside in html for outside in ("url(", "@import", "\x1b"))


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_a_browser_reads_it_the_same_way(hostile, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *flags, "--enable-logging=stderr", "--dump-dom", hostile.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert_inert(shown.stdout)
    assert "CONSOLE" not in shown.stderr
