"""A submit that the cluster drives by itself, and following it.

The job files are read here. The resolved submit and every local file that it names go through the store, so
the cluster needs no copy of the project. The submit holds the values of `builder.env`, so it is stored
encrypted, with the key in the job's command line: neither the store nor Ray's list of jobs shows them.
"""

import json
import shlex
import sys
import time
import uuid
from dataclasses import dataclass, replace
from typing import Annotated, Any

from cryptography.fernet import Fernet
from pydantic import TypeAdapter

import farm
from farm.cluster.jobs import HEAD_SILENCE, JobServer, JobState
from farm.driver.engine import make_engines
from farm.driver.options import SubmitOptions
from farm.driver.pools import Pools, store_settings
from farm.driver.publish import publish
from farm.driver.resolve import ResolvedSubmit, resolve_submit, upload_files
from farm.driver.results import SubmitResult
from farm.driver.run import running
from farm.errors import BadInput, Transient
from farm.graph.sources.resolve import share
from farm.store import layout
from farm.store.channels import read_channel, require_writable
from farm.store.leases import writing
from farm.store.signing import Keys
from farm.store.store import open_store, resuming_uploads
from farm.util.backoff import Backoff
from farm.util.files import cache_root, write_atomic
from farm.util.options import Argument, Option
from farm.util.progress import Event, Progress, silent
from farm.worker.settings import RunSettings

RESULT_MARK = "farm-result: "
_STAY_HERE = {
    "sign_key": (
        "the key never leaves this machine. Submit to another channel, then promote its digest with the key"
    ),
    "trust": "submit to a channel that is not signed, then promote its digest",
    "api_key": "Ray shows a job's settings to everyone. Set HF_TOKEN on the cluster's nodes",
    "env_file_path": "Ray shows a job's settings to everyone. Set the variables on the cluster's nodes",
}


@dataclass(frozen=True)
class JobStatus:
    """Where a detached submit stands. `status` is Ray's: pending, running, succeeded, failed or stopped."""

    job: str
    status: str
    ended: bool
    result: SubmitResult | None

    def to_json(self) -> dict[str, Any]:
        return {**(self.result or SubmitResult()).to_json(), "job": self.job, "status": self.status}


def hand_over(options: SubmitOptions) -> SubmitResult:
    for option, cause in _STAY_HERE.items():
        if getattr(options, option):
            raise BadInput(f"--detach cannot take --{option.replace('_', '-')}: {cause}.")
    server = JobServer(options.address)
    resolved = resolve_submit(options, options.progress)
    require_writable(read_channel(options.opened, options.channel), options.channel, Keys())
    with resuming_uploads(options.opened) as store, writing(store, options.progress):
        upload_files(resolved, store)
        sources = [each.source for model in resolved.models for each in (model, model.baseline) if each]
        for source in {source.sha256: source for source in sources}.values():
            share(source, store, options.progress)
        key, text = (
            Fernet.generate_key(),
            TypeAdapter(ResolvedSubmit).dump_json(resolved, exclude_defaults=True),
        )
        blob = store.put_bytes(Fernet(key).encrypt(text), private=True)
    name = f"farm-{uuid.uuid4().hex[:10]}"
    request = {
        "store": store.url,
        "submit": blob.sha256,
        "key": key.decode(),
        "settings": store_settings(),
        "farm": farm.__version__,
    }
    server.start(name, shlex.join(["python", "-m", "farm.cli.job", json.dumps(request)]))
    write_atomic(
        cache_root() / "last-job.json", json.dumps({"job": name, "address": options.address}).encode()
    )
    return SubmitResult(channel=options.channel, job=name)


def carry_out(request: dict[str, Any], progress: Progress) -> SubmitResult:
    """The job itself, on the cluster's head node."""
    if request["farm"] != farm.__version__:
        raise BadInput(f"The cluster has trt-farm {farm.__version__}, and the submitter {request['farm']}.")
    settings = RunSettings(request["store"], store_settings=request["settings"])
    settings.adopt_store_settings()
    store = open_store(settings.store)
    if store.backend.stat(layout.blob_key(request["submit"], private=True)) is None:
        raise BadInput(
            f"The cluster does not share the store {store.url}. Use a bucket: --store s3://bucket/prefix"
        )
    text = Fernet(request["key"]).decrypt(store.get_bytes(request["submit"], private=True))
    resolved = TypeAdapter(ResolvedSubmit).validate_json(text)
    settings = replace(settings, options=resolved.options)
    with running(Pools(settings, "auto", progress, on_device=False), store, Keys(), progress) as run:
        return publish(run, make_engines(run, resolved))


def _poll(server: JobServer, job: str) -> tuple[JobState, str]:
    """A tunnel or a busy head drops a request now and then."""
    deadline = time.monotonic() + HEAD_SILENCE
    for _ in Backoff(sys.maxsize):
        try:
            return server.state(job), server.output(job)
        except Transient as error:
            failure = error
        if time.monotonic() > deadline:
            break
    raise Transient(f"{failure}\nThe job may still be running:  farm status {job} --address {server.address}")


def status(
    job: Annotated[str | None, Argument("Default: the last one detached from here.")] = None,
    *,
    address: Annotated[str | None, Option("The cluster's dashboard, like http://HEAD:8265.")] = None,
    follow: Annotated[bool, Option("Wait until it ends.")] = True,
    stop: Annotated[bool, Option("Stop it.")] = False,
    progress: Progress = silent,
) -> JobStatus:
    """Where a detached submit stands, by default this user's last. Its lines come as notes."""
    try:
        last = json.loads((cache_root() / "last-job.json").read_text())
    except (OSError, ValueError):
        last = {}
    job = job or last.get("job")
    if job is None:
        raise BadInput(
            "Nothing was detached from here. Name the job:  farm status JOB --address http://HEAD:8265"
        )
    server, shown, result = JobServer(address or last.get("address")), 0, None
    if stop:
        server.stop(job)
    while True:
        state, output = _poll(server, job)
        lines = output.split("\n")[: None if state.ended else -1]
        for line in filter(None, lines[shown:]):
            if line.startswith(RESULT_MARK):
                result = TypeAdapter(SubmitResult).validate_json(line.removeprefix(RESULT_MARK))
            else:
                progress(Event("note", line))
        shown = max(shown, len(lines))
        if state.ended or not follow:
            return JobStatus(job, state.status, state.ended, result)
        time.sleep(1)
