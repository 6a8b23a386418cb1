"""A store behind a web server."""

import datetime
import ipaddress
import ssl
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import farm
from farm.errors import BadInput, StoreUnavailable
from farm.store.store import open_store
from tests.support.deploy import DEVICE, in_parts, web_server
from tests.support.releases import make_entry, publish

DATA = bytes(range(250))


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=tests"), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(
        draft.add_extension(loopback, False).sign(key, hashes.SHA256()).public_bytes(pem) + secret
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_https_needs_a_trusted_certificate_and_no_credentials(store, monkeypatch):
    publish(store, make_entry(store))
    with web_server(store.url, self_signed(Path("server.pem"))) as server:
        with pytest.raises(StoreUnavailable, match="certificate"):
            farm.pull("m", store=server.url, device=DEVICE)
        monkeypatch.setenv("SSL_CERT_FILE", "server.pem")
        assert farm.pull("m", store=server.url, device=DEVICE).pulled[0].path.read_bytes() == b"engine"
    assert server.requests[0][2]["Cache-Control"] == "no-cache"
    assert not any("Authorization" in headers for *_, headers in server.requests)


@pytest.mark.parametrize("ranges", [True, False])
def test_reading_with_and_without_ranges(store, ranges):
    entry = in_parts(make_entry(store, DATA), DATA, 50)
    publish(store, entry)
    store.backend.write("plain", DATA)
    with web_server(store.url) as server:
        server.ranges, backend = ranges, open_store(server.url).backend
        assert b"".join(backend.stream("plain", 10, 5)) == DATA[10:15]
        assert b"".join(backend.stream("plain", 240)) == DATA[240:]
        assert backend.stat("plain").size == len(DATA)
        assert backend.read("absent") is None and backend.stat("absent") is None
        assert farm.pull("m", store=server.url, device=DEVICE).pulled[0].path.read_bytes() == DATA
    assert sum(entry.sha256 in path for path, *_ in server.requests) == (6 if ranges else 2)


@pytest.mark.parametrize(
    ("verdict", "kind", "message"),
    [
        (403, BadInput, "no credentials"),
        (502, StoreUnavailable, "502"),
        ("cut", StoreUnavailable, "cannot be reached"),
        (b"<html>Log in to the Wi-Fi", StoreUnavailable, "web page"),
    ],
)
def test_bad_answers(store, verdict, kind, message):
    store.backend.write("key", DATA)
    with web_server(store.url) as server, pytest.raises(kind, match=message):
        server.rule = lambda path, offset: verdict
        open_store(server.url).backend.read("key")


def test_it_is_read_only():
    with pytest.raises(BadInput, match="cannot be written to"):
        publish(open_store("https://127.0.0.1:9/engines"))


@pytest.mark.parametrize("url", ["https://", "https://u:secret@127.0.0.1:9", "https://127.0.0.1:9/?k=secret"])
def test_addresses_with_secrets_are_refused_without_repeating_them(url):
    with pytest.raises(BadInput) as caught:
        open_store(url)
    assert "secret" not in str(caught.value)
