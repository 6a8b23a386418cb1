"""Labels and messages, and what a submit or an import says of the channel that it goes into."""

from pathlib import Path

import pytest

import farm
from farm.errors import BadInput
from farm.store.step_notes import StepNote
from tests.driver.test_failures import verdict
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.releases import RTX_4090, make_entry, publish
from tests.support.toolchains import rtx_version

pytestmark = pytest.mark.usefixtures("default_store")
TARGETS = {"a": {"runtime": "tensorrt-rtx", "cc": [8.6]}, "b": {"runtime": "tensorrt-rtx", "cc": [8.9]}}


def train(seed):
    write_jobs({"m": model(graphs.matmul(Path("m.onnx"), seed), analyze=False)}, TARGETS)


def warnings(function, *arguments, **options):
    events = []
    function(*arguments, **options, progress=events.append)
    return "\n".join(event.name for event in events if event.activity == "warning")


@pytest.mark.parametrize(
    ("labels", "cleaned"),
    [
        (" run = 42 ", {"run": "42"}),
        (["url=https://ci/x?a=1,2", "url=https://ci/x?a=1,2"], {"url": "https://ci/x?a=1,2"}),
        ({"epoch": 7, "données": "été"}, {"epoch": "7", "données": "été"}),
    ],
)
def test_labels_as_people_write_them(labels, cleaned):
    assert StepNote.parse(labels, None).labels == cleaned


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("run", "has no value"),
        ("run=", "has no value"),
        ("=42", "cannot be a key"),
        ("run: 42", "Write KEY=VALUE"),
        ("run=a\nb", "one line"),
        (["run=1", "run=2"], "Keep one"),
        ([f"k{n}=1" for n in range(33)], "at most 32"),
    ],
)
def test_a_wrong_label_is_refused_before_any_work(labels, cause):
    with pytest.raises(BadInput, match=cause):
        farm.build("no-such.onnx", labels=labels)


def test_a_promotions_note_is_on_its_step_and_the_engines_labels_follow(store):
    first = publish(store, make_entry(store, b"1", labels={"run": "41"})).step.manifest
    note = ("--label", "ticket=<b>7", "--message", "For the launch\n\n<script>")
    assert farm_cli("promote", "latest", "prod", *note, "--json").json["manifest"] == first
    farm.policy("prod", same_interface=True)
    for command in ("ls", "history"):
        assert 'run=41 ticket=<b>7 "For the launch' in farm_cli(command, "--channel", "prod").out
    page = Path(farm.report(channel="prod").path).read_text()
    assert "ticket=&lt;b&gt;7" in page and "run=41" in page and "<script>" not in page
    assert "not recorded" in farm_cli("promote", "latest", "prod", "--message", "Again").err

    publish(store, make_entry(store, b"2", labels={"run": "42"}))
    assert "Labels of m: run=41 -> run=42" in farm_cli("promote", "latest", "prod").out
    farm_cli("rollback", "--channel", "prod", "--label", "incident=9", "--message", "Recall fell")
    listing = farm.ls(channel="prod")
    assert (listing.labels, listing.message) == ({"run": "41", "incident": "9"}, "Recall fell")
    assert listing.engines[0].labels == {"run": "41"}


def test_a_submits_labels_change_no_key_and_are_no_release():
    train(0)
    farm_cli("build", "--label", "run=40", "--message", "First")
    train(1)
    farm.build(labels={"run": 41})
    keys = [entry.key for entry in entries()]
    assert not farm.build().moved
    assert statuses(farm.build(labels="data=march")) == ["cached"]
    assert [(e.key, e.labels) for e in entries()] == [(key, {"run": "41", "data": "march"}) for key in keys]
    assert farm.history().steps[-1].message == "First"
    assert farm.rollback().restores == 1
    assert entries()[0].labels == {"run": "40"}
    assert "was rolled back at step 4" in warnings(farm.build)


def test_a_submit_or_an_import_to_another_channel_than_latest_meets_the_gates(store):
    for seed in (0, 1):
        train(seed)
        farm.build()
        farm.build(channel="prod", allow="unmeasured")
    bad = entries()[0]
    for channel in ("latest", "prod"):
        farm.rollback(channel=channel)
    Path("m.engine").write_bytes(store.get_bytes(bad.sha256))
    device = RTX_4090 | {"runtimes": {"tensorrt-rtx": rtx_version()}}
    with pytest.raises(BadInput, match="--allow rolled-back"):
        farm.import_engine("m.engine", model="m", precision="fp16", device=device, channel="prod")
    for batch, gates in ((64, "--allow rolled-back"), (2, "--allow interface --allow rolled-back")):
        write_jobs(
            {"m": model(Path("m.onnx"), precision="fp16", analyze=False, dims={"n": [1, 1, batch]})}, TARGETS
        )
        assert f"add:  --allow unmeasured {gates}\n" in farm_cli("build", "--channel", "prod", code=2).err
        assert farm.build().moved
    assert farm.ls(channel="prod").sequence == 3


def test_a_refused_submit_still_takes_away_what_failed_its_check():
    graph = model(graphs.relu(Path("m.onnx")), analyze=False)
    write_jobs({"m": graph})
    farm.build()
    farm.policy("latest", require_check="loaded")
    verdict(entries()[0], "8.6")
    write_jobs({"m": graph, "n": dict(graph, dims={"n": 2})})
    refusal = farm_cli("build", code=2).err
    assert "wrong results" in refusal and "n fp32 for desktop: not loaded" in refusal
    assert "lost-target" not in refusal
    assert [(entry.model, entry.built_for.cc) for entry in entries()] == [("m", ("8.9",))]


def test_older_weights_and_imports_with_no_graph_are_noticed(store):
    train(0)
    assert not warnings(farm.build)
    Path("m.engine").write_bytes(store.get_bytes(entries()[0].sha256))
    device = RTX_4090 | {"runtimes": {"tensorrt-rtx": rtx_version()}}
    adopt = {"model": "m", "precision": "fp16", "device": device, "target": "edge"}
    assert farm.import_engine("m.engine", **adopt, labels="by=trtexec").labels == {"by": "trtexec"}
    assert not warnings(farm.build)

    train(1)
    assert "for edge is stale: it was imported with no --onnx" in warnings(farm.build)
    assert "no --onnx" in farm.promote("latest", "prod", allow="stale").warnings[0]
    train(0)
    late = warnings(farm.build, targets="a")
    assert "goes back to older weights" in late and "at step 3" in late and "for b is stale" in late
    assert not farm.import_engine("m.engine", **adopt, onnx="m.onnx").stale

    farm.policy("prod", require_check="loaded")
    with pytest.raises(BadInput, match=r"(?s)Nothing was imported.*--allow unchecked"):
        farm.import_engine("m.engine", **adopt | {"model": "n"}, channel="prod")
    farm.import_engine("m.engine", **adopt | {"model": "n"}, channel="prod", allow="unchecked")
    refusal = farm_cli("build", "--channel", "prod", "--targets", "a", code=2).err
    assert "--allow stale --allow unchecked" in refusal and "cached" in refusal
    farm_cli("build", "--channel", "prod", "--allow", "unchecked")
    steps = farm.history(channel="prod").steps
    assert [(step.action, step.allowed) for step in steps[:2]] == [
        ("submit", ("unchecked",)),
        ("import", ("unchecked",)),
    ]


def test_a_late_build_that_the_channel_still_holds_is_noticed():
    targets = TARGETS | {"b": {"runtime": "tensorrt-rtx", "cc": [7.5]}}

    def build(seed, chosen):
        write_jobs({"m": model(graphs.relu(Path("m.onnx"), f"x{seed}"), analyze=False)}, targets)
        return warnings(farm.build, targets=chosen)

    build(41, "a")
    assert "for a is stale" in build(42, "b")
    assert "goes back to older weights" in build(41, "a")
