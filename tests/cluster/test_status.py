"""Following a detached submit through a dashboard that drops requests."""

import json
from pathlib import Path

import pytest

import farm
from farm.errors import Transient
from tests.support.deploy import web_server

ANSWERS = {
    "version": {"ray_version": "2.61.0"},
    "authentication_mode": {"authentication_mode": "token"},
    "job": {"status": "FAILED"},
    "logs": {"logs": "first\nlast"},
}


@pytest.fixture
def dashboard():
    """Each of the next requests for the log takes one of `faults`."""

    def rule(path, offset):
        if path.endswith("logs") and server.faults:
            return server.faults.pop()
        return 200, {}, json.dumps(ANSWERS[path.rpartition("/")[2]]).encode()

    with web_server(Path.cwd()) as server:
        server.rule = rule
        yield server


@pytest.mark.parametrize("fault", [502, (200, {}, b"<html>Reconnecting</html>"), (200, {}, b'{"logs": "fir')])
def test_dropped_polls_are_repeated(dashboard, fault):
    dashboard.faults, events = [fault] * 2, []
    assert farm.status("job", address=dashboard.url, progress=events.append).ended
    assert [event.name for event in events] == ["first", "last"]


def test_a_head_that_stays_silent_is_given_up_with_the_way_back(dashboard, monkeypatch):
    monkeypatch.setattr("farm.api.detached.HEAD_SILENCE", 0)
    dashboard.faults = [502] * 100
    with pytest.raises(Transient, match=f"farm status job --address {dashboard.url}"):
        farm.status("job", address=dashboard.url)
