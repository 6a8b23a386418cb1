"""A fleet of 200 on S3. Its devices pull in this process, but for three that are `farm pull --watch`."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import boto3
import pytest

import farm
from farm.deploy.reports import open_reports
from farm.errors import BadInput
from farm.records import Rollout
from farm.store.store import open_store
from tests.support.cli import FARM, farm_cli
from tests.support.cluster import eventually
from tests.support.fleet import KINDS, Device, release
from tests.support.toolchains import ROOT

SALT = "fixed"


def start_watcher(device, stack):
    Path(f"{device.id}.json").write_text(json.dumps(device.description))
    options = device.options | {"device": f"{device.id}.json", "store": device.store.url, "interval": "0.5s"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    settings = os.environ | {"FARM_CACHE": str(Path("devices", device.id, "cache").absolute())}
    process = subprocess.Popen(
        [*FARM, "pull", "m", "--watch", *flags], env=settings, stdout=subprocess.DEVNULL
    )
    stack.enter_context(process)
    stack.callback(process.kill)


@pytest.mark.skipif(not shutil.which("minio"), reason="too slow on moto")
@pytest.mark.slow
def test_a_good_release_reaches_the_fleet_and_a_bad_one_stops_at_its_first_stage(s3_url, monkeypatch):
    store, reports, kinds = open_store(f"{s3_url}/store"), f"{s3_url}/reports", list(KINDS)
    monkeypatch.setenv("FARM_STORE", store.url)
    # One client for all, as each takes longer to make than a pull does.
    place = open_reports(reports, store)
    monkeypatch.setattr("farm.deploy.reporter.open_reports", lambda *_: place)
    fleet = [Device(f"device-{number}", kinds[number % 3], store, reports) for number in range(200)]

    def share(percent):
        rollout = Rollout(manifest="0" * 64, percent=percent, salt=SALT, since=1)
        return {device.id for device in fleet if rollout.includes(device.id)}

    first = share(5)
    failing = [device for device in fleet if device.id in first and device.gpu == kinds[1]]
    watchers = [
        failing[0],
        next(d for d in fleet if d.id in first and d.gpu == kinds[0]),
        next(d for d in fleet if d.id not in share(25)),
    ]

    def settle():
        """Have every device look at the channel, and return which have each run."""
        for device in (device for device in fleet if device not in watchers):
            device.pull()
        step = farm.ls(channel="prod").sequence

        def reported():
            listed = farm.fleet(channel="prod", devices=True).devices
            return len(listed) == len(fleet) and all(each.sequence == step for each in listed)

        eventually(reported, "the watchers to report")
        return {run: {d.id for d in fleet if d.run == run} for run in {device.run for device in fleet}}

    release(store, 1)
    farm.promote("latest", "prod")
    farm.policy("prod", reports=reports)
    with ExitStack() as stack:
        for device in watchers:
            start_watcher(device, stack)
        assert settle() == {"1": share(100)}
        release(store, 2)
        for percent in (5, 25, 100):
            farm_cli("promote", "latest", "prod", "--percent", percent, "--salt", SALT)
            assert settle()["2"] == share(percent)
            assert farm.fleet(channel="prod", halt=True).counts["current"] == 200
        farm_cli("promote", "latest", "prod")

        release(store, 3, bad=[kinds[1]])
        farm_cli("promote", "latest", "prod", "--percent", 5, "--salt", SALT)
        assert settle()["3"] == first - {device.id for device in failing}
        assert farm.fleet(channel="prod").counts["held_back"] == len(failing)
        said = farm_cli("promote", "latest", "prod", "--percent", 25, code=2).err
        assert f"{len(failing)} of {len(failing)} failed on {kinds[1]}" in said and kinds[0] not in said
        farm_cli("fleet", "--channel", "prod", "--halt", code=1)
        assert "health check" in farm_cli("history", "--channel", "prod").out
        assert settle() == {"2": share(100)} and farm.fleet(channel="prod").counts["current"] == 200


@pytest.mark.skipif(not shutil.which("minio"), reason="only MinIO enforces this")
def test_the_documented_rights_let_a_device_write_its_own_report_and_no_more(
    s3_url, s3_endpoint, store, monkeypatch
):
    reports = f"{s3_url}/reports"
    (policy,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/rollouts.md").read_text(), re.DOTALL)
    release(store, 1, channel="prod")
    user, role = (
        os.environ["AWS_ACCESS_KEY_ID"],
        {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "test"},
    )
    sts = boto3.client("sts", endpoint_url=s3_endpoint)
    given = sts.assume_role(**role, Policy=policy.replace("fleet/reports", reports[5:]))["Credentials"]
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", given["AccessKeyId"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", given["SecretAccessKey"])
        patch.setenv("AWS_SESSION_TOKEN", given["SessionToken"])
        said = []
        for name in (user, f"{user}-2", f"{user}@x"):
            Device(name, "RTX 4090", store, reports).pull(progress=said.append)
        assert sum("AccessDenied" in event.name for event in said) == 2
        with pytest.raises(BadInput, match="AccessDenied"):
            farm.fleet(store=store, channel="prod", reports=reports)
    assert [
        each.id for each in farm.fleet(store=store, channel="prod", reports=reports, devices=True).devices
    ] == [user]
