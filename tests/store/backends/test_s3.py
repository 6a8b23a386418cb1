"""S3 as companies run it: least rights, Object Lock, KMS, versions, short-lived credentials and profiles."""

import json
import os
import re
import shutil
import socket
import uuid
from pathlib import Path

import boto3
import pytest

import farm
from farm.errors import BadInput, StoreUnavailable
from farm.records import Verification
from farm.store import layout
from farm.store.backends import retry, s3
from farm.store.backends.s3_client import adopt_settings, own_settings
from farm.store.logs import find_logs, log_text
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import model, write_jobs
from tests.support.releases import make_entry, publish
from tests.support.s3 import proxy_for
from tests.support.toolchains import ROOT

needs_minio = pytest.mark.skipif(not shutil.which("minio"), reason="only MinIO enforces this")
PART = 5 << 20
_ROOT_USER = {name: os.environ[name.upper()] for name in ("aws_access_key_id", "aws_secret_access_key")}


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    with proxy_for(s3_endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def in_parts(monkeypatch):
    """A file that goes up in two parts."""
    monkeypatch.setattr(s3, "_UPLOAD_PART", PART)
    Path("large").write_bytes(os.urandom(PART + 1))
    return Path("large")


def documented_policy(who, url):
    """The policy that a row of the table of rights describes."""
    lines = (ROOT / "docs/store.md").read_text().splitlines()
    head, row = (
        [re.findall("`(.*?)`", cell) for cell in line.split("|")[2:-1]]
        for start in ("| who ", f"| {who}")
        for line in lines
        if line.startswith(start)
    )
    place = url.replace("s3://", "arn:aws:s3:::")
    grants = [(actions, [f"{place}/{keys}" for keys in cell]) for actions, cell in zip(head[:-1], row)]  # noqa: B905
    grants.append((row[-1], [place.partition("/")[0]]))
    statements = [{"Effect": "Allow", "Action": act, "Resource": on} for act, on in grants if act and on]
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


@pytest.fixture
def become(s3_url, s3_endpoint, monkeypatch):
    """Take temporary credentials that have the rights of one row, and no others."""
    sts = boto3.client("sts", endpoint_url=s3_endpoint, **_ROOT_USER)

    def take(who):
        role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "test"}
        given = sts.assume_role(**role, Policy=documented_policy(who, s3_url))["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", given["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", given["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", given["SessionToken"])
        return open_store(s3_url)

    return take


@needs_minio
def test_the_documented_rights_are_enough_and_give_no_more(become, in_parts):
    store = become("builders")
    samples = store.put_file(in_parts, private=True)
    graphs.relu("m.onnx")
    write_jobs({"built": model("m.onnx")})
    assert farm.build(store=store.url).ok
    for content in (b"1", b"2"):
        publish(store, make_entry(store, content, verify=Verification(private_inputs=samples)))
        farm.promote("latest", "prod", store=store)
    farm.rollback(store=store, channel="prod")
    farm.rm("built", store=store, channel="latest")
    farm.pin("prod", store=store)
    farm.pin("prod", store=store, remove=True)
    farm.mirror(store, "copy", channel="prod")
    farm.mirror("copy", store, channel="prod")
    assert farm.fsck(store=store).ok and farm.logs("built", store=store).text
    (log,) = find_logs(store)
    assert farm.gc(store=store, keep=1, grace=0).garbage
    assert [info.key for prefix in ("leases/", "probes/") for info in store.backend.list(prefix)] == []
    with pytest.raises(BadInput, match="AccessDenied"):
        store.backend.delete(layout.channel_key("prod"))

    mistaken = store.put_bytes(b"changed on the way")
    store.discard(mistaken.sha256)
    assert store.missing([mistaken]) == {mistaken.sha256}
    store.put_bytes(b"changed on the way")

    store = become("devices")
    (pulled,) = farm.pull("m", store=store, channel="prod", target="t").pulled
    assert pulled.path.read_bytes() == b"1"
    assert (
        farm.history(store=store, channel="prod").steps[0].manifest
        == farm.ls(store=store, channel="prod").manifest
    )
    for refused in (
        lambda: store.get_file(samples.sha256, Path("samples"), private=True),
        lambda: store.records(layout.BUILDS),
        lambda: log_text(store, log),
        lambda: store.put_bytes(b"engine"),
    ):
        with pytest.raises(BadInput, match="AccessDenied"):
            refused()
    assert "Logs are private" in farm_cli("logs", "built", "--store", store.url, code=2).err

    store, warnings = become("gc"), []
    backend = store.backend
    backend.write(layout.blob_key("0" * 64), b"rot")
    assert [problem.repair for problem in farm.fsck(store=store, repair=True).problems] == [
        "set aside in damaged/"
    ]
    backend.client.create_multipart_upload(Bucket="engines", Key=backend.prefix + layout.blob_key("1" * 64))
    assert farm.gc(store=store, keep=1, grace=0, yes=True, progress=warnings.append).garbage
    assert (warnings, backend.sweep(float("inf"))) == ([], 1)


@needs_minio
def test_a_bucket_with_object_lock_and_a_kms_key(proxy, s3_endpoint, in_parts):
    bucket, client = uuid.uuid4().hex, boto3.client("s3", endpoint_url=s3_endpoint)
    client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    key = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": "tests"}}
    client.put_bucket_encryption(Bucket=bucket, ServerSideEncryptionConfiguration={"Rules": [key]})
    # AWS demands the checksum on such a bucket. MinIO only checks one that is given.
    proxy.rule = lambda method, path, headers: (
        400 if method == "PUT" and "Content-MD5" not in headers else None
    )
    store, sent = open_store(f"s3://{bucket}"), []
    store.get_file(store.put_file(in_parts, sent.append).sha256, Path("back"))
    assert sum(sent) == PART + 1
    assert store.put_file(Path(__file__)).size
    for content in (b"1", b"2"):
        publish(store, make_entry(store, content))
    head = client.head_object(Bucket=bucket, Key=layout.channel_key("latest"))
    assert (head["ServerSideEncryption"], head["ObjectLockMode"]) == ("aws:kms", "COMPLIANCE")
    for confirm in ((), ("--yes",)):
        said = farm_cli("gc", "--store", store.url, "--keep", "1", "--grace", "0", *confirm).out
        assert "keeps old versions" in said
    assert farm.gc(store=store, keep=1, grace=0, yes=True).garbage == ()
    assert farm.fsck(store=store).ok
    assert farm.pull("m", store=store, target="t").pulled[0].path.read_bytes() == b"2"


def test_a_plain_bucket_keeps_no_versions(s3_url):
    store = open_store(s3_url)
    publish(store, make_entry(store))
    assert not farm.gc(store=store, yes=True).versioned


def test_a_kms_refusal_names_the_rights(proxy, s3_url):
    proxy.rule = lambda *request: (400, "KMS.AccessDeniedException")
    assert "kms:Decrypt" in farm_cli("ls", "--store", s3_url, code=2).err


@pytest.mark.parametrize("answer", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_expired_credentials_are_an_outage_that_new_ones_end(proxy, s3_url, monkeypatch, answer, in_parts):
    def log_in(**credentials):
        Path("credentials").write_text("[default]\n" + "".join(f"{k}={v}\n" for k, v in credentials.items()))

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    log_in(**_ROOT_USER, aws_session_token="old")
    proxy.rule = lambda method, path, headers: answer if "X-Amz-Security-Token" in headers else None
    backend = s3.S3Backend(s3_url)
    for call in (lambda: backend.stat("k"), lambda: backend.upload("k", in_parts)):
        with pytest.raises(StoreUnavailable, match=r"credentials for .* have expired"):
            call()
    log_in(**_ROOT_USER)
    backend.write("k", b"1")
    assert backend.read("k").data == b"1"


@pytest.mark.parametrize(
    ("step", "answer", "firsts"),
    [
        ("partNumber=2", 503, 1),
        ("partNumber=2", (400, "ExpiredToken"), 1),
        ("POST ?uploadId", 503, 1),
        ("POST ?uploadId", (404, "NoSuchUpload"), 2),
    ],
)
def test_an_upload_keeps_its_parts_through_an_outage(
    proxy, s3_url, in_parts, monkeypatch, step, answer, firsts
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.01)
    faults, sent = [answer], []
    proxy.rule = lambda method, path, headers: (
        faults.pop() if faults and step in f"{method} {path[path.find('?') :]}" else None
    )
    backend = retry.RetryingBackend(s3.S3Backend(s3_url))
    backend.upload("k", in_parts, sent.append)
    assert (faults, sum("partNumber=1" in path for _, path in proxy.requests)) == ([], firsts)
    assert b"".join(backend.stream("k")) == in_parts.read_bytes()
    assert PART <= sum(sent) <= PART + 1


@pytest.mark.parametrize("command", ["import", "mirror"])
def test_an_import_and_a_mirror_keep_their_parts_too(proxy, s3_url, in_parts, monkeypatch, command):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.01)
    faults = [503]
    proxy.rule = lambda method, path, headers: faults.pop() if faults and "partNumber=2" in path else None
    Path("l4.json").write_text(json.dumps({"gpu": "L4", "runtimes": {"tensorrt": "10.16.1.11"}}))
    store = s3_url if command == "import" else "source"
    entry = farm.import_engine(in_parts, model="m", precision="fp16", device="l4.json", store=store)
    if command == "mirror":
        farm.mirror(store, s3_url)
    assert (faults, sum("partNumber=1" in path for _, path in proxy.requests)) == ([], 1)
    assert open_store(s3_url).get_bytes(entry.sha256) == in_parts.read_bytes()


def test_an_upload_that_is_given_up_leaves_no_parts(proxy, s3_url, in_parts, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy.rule = lambda method, path, headers: 503 if "partNumber=2" in path else None
    backend = retry.RetryingBackend(s3.S3Backend(s3_url), "0s")
    with pytest.raises(StoreUnavailable, match="503"):
        backend.upload(layout.blob_key("0" * 64), in_parts)
    assert backend.inner.sweep(float("inf")) == 0


def test_an_upload_may_stall_as_long_as_a_download(s3_url, in_parts, monkeypatch):
    backend, waits, send = s3.S3Backend(s3_url), set(), socket.socket.sendall

    def sendall(connection, data):
        waits.add(connection.gettimeout())
        send(connection, data)

    monkeypatch.setattr(socket.socket, "sendall", sendall)
    backend.upload("k", in_parts)
    assert waits == {backend.client.meta.config.read_timeout}


def test_a_mistyped_key_is_no_outage(proxy, s3_url):
    proxy.rule = lambda *request: (403, "InvalidAccessKeyId")
    with pytest.raises(BadInput, match="InvalidAccessKeyId"):
        s3.S3Backend(s3_url).stat("k")


def test_the_endpoint_of_a_profile_reaches_a_node_that_has_none(s3_endpoint, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if not re.match("AWS_(END|DEF)", k)}
    )
    Path("config").write_text(
        "[default]\nregion = us-east-1\nservices = own\n"
        f"[services own]\ns3 =\n  endpoint_url = {s3_endpoint}\n"
    )
    os.environ["AWS_CONFIG_FILE"] = "config"
    settings = own_settings()
    assert settings == {"AWS_ENDPOINT_URL_S3": s3_endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    adopt_settings({"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9"})
    assert own_settings() == settings
    os.environ["AWS_CONFIG_FILE"] = "none"
    assert own_settings() == {}
    adopt_settings(settings)
    backend = s3.S3Backend("s3://engines")
    assert backend.client.meta.endpoint_url == s3_endpoint
    assert backend.stat("absent") is None
