"""A store behind a web server."""

import base64
import datetime
import gzip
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


@pytest.fixture
def web(store):
    store.backend.write("key", DATA)
    with web_server(store.url) as server:
        yield server


def test_requests_of_every_kind_share_one_connection(web):
    backend = open_store(web.url).backend
    answers = {"/moved": (308, {"Location": "/key"}, b"moved"), "/absent": (404, {}, b"not here")}
    web.rule = lambda path, offset: answers.get(path)
    known = backend.read("moved")
    assert backend.read("key", known) is known and backend.read("absent") is None
    assert backend.serves_ranges("key") and backend.stat("key").size == len(DATA)
    assert b"".join(backend.stream("key", 10, 5)) + b"".join(backend.stream("key")) == DATA[10:15] + DATA
    assert (len(web.requests), len(web.clients)) == (8, 1)


def test_a_stream_that_was_left_does_not_spoil_the_next_answer(store, web):
    store.backend.write("large", bytes(8 << 20))
    backend = open_store(web.url).backend
    next(backend.stream("large"))
    assert b"".join(backend.stream("key")) == DATA


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_to_another_server_keeps_its_query_and_the_range(store, web, status):
    with web_server(store.url) as cdn:
        web.rule = lambda path, offset: (status, {"Location": f"{cdn.url}{path}?signature=a%2Fb"})
        assert b"".join(open_store(web.url).backend.stream("key", 10, 5)) == DATA[10:15]
    assert [request[:2] for request in cdn.requests] == [("/key?signature=a%2Fb", 10)]


def test_redirects_never_leave_https_and_never_go_on_for_ever(store, web, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "server.pem")
    with web_server(store.url, self_signed(Path("server.pem"))) as secure:
        secure.rule = lambda path, offset: (308, {"Location": f"{web.url}/key?signature=secret"})
        with pytest.raises(BadInput, match="not https") as caught:
            open_store(secure.url).backend.read("key")
    assert not web.requests and "secret" not in str(caught.value)
    web.rule = lambda path, offset: (302, {"Location": path})
    with pytest.raises(BadInput, match="redirects 10 times"):
        open_store(web.url).backend.read("key")


def test_a_blob_is_never_decompressed(web):
    packed = gzip.compress(DATA)
    web.rule = lambda path, offset: (200, {"Content-Encoding": "gzip"}, packed)
    backend = open_store(web.url).backend
    assert b"".join(backend.stream("key")) == backend.read("key").data == packed
    assert web.requests[0][2]["Accept-Encoding"] == "identity"


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_proxies_come_from_the_environment_and_alone_get_their_password(store, web, scheme, monkeypatch):
    behind = "127.0.0.1:9"
    with web_server(store.url) as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"{scheme}me:s%40cret@127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", web.url.removeprefix("http://"))
        proxy.rule = lambda path, offset: 407 if path == behind else (302, {"Location": f"{web.url}/key"})
        assert open_store(f"http://{behind}").backend.read("key").data == DATA
        with pytest.raises(StoreUnavailable, match="407") as caught:
            open_store(f"https://{behind}").backend.read("key")
    login = f"Basic {base64.b64encode(b'me:s@cret').decode()}"
    asked = {(path, headers["Proxy-Authorization"]) for path, _, headers in proxy.requests}
    assert asked == {(f"http://{behind}/key", login), (behind, login)}
    assert not any("Authorization" in name for name in web.requests[0][2]) and "cret" not in str(caught.value)


def test_a_server_without_ranges_that_always_breaks_is_given_up(store, web):
    entry = make_entry(store, DATA)
    publish(store, entry)
    web.ranges, web.rule = False, lambda path, offset: "cut" if entry.sha256 in path else None
    with pytest.raises(StoreUnavailable):
        farm.pull("m", store=web.url, device=DEVICE)


def test_it_is_read_only():
    with pytest.raises(BadInput, match="cannot be written to"):
        publish(open_store("https://127.0.0.1:9/engines"))


@pytest.mark.parametrize("url", ["https://", "https://u:secret@127.0.0.1:9", "https://127.0.0.1:9/?k=secret"])
def test_addresses_with_secrets_are_refused_without_repeating_them(url):
    with pytest.raises(BadInput) as caught:
        open_store(url)
    assert "secret" not in str(caught.value)
