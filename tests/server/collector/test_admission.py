"""Who may connect to the collector."""

import codecs

import pytest

from bucketwheel.clients import device_token, read_secret
from bucketwheel.server import Settings, StartupError
from bucketwheel.server.collector import collector
from bucketwheel.server.collector.admission import HelloCheck
from support.apps import echo_app
from support.certificates import client_context, write_authority
from support.collector import stored
from support.process import run, serving

SECRET = b"correct horse battery staple"
# printf meter-1 | openssl dgst -sha256 -hmac 'correct horse battery staple'
TOKEN = b"253f438a475687a873acaeb4531db366722b119d8a13c63afe4ddf73c63b4b3a"


@pytest.fixture
def secret_file(tmp_path):
    (tmp_path / "secret").write_bytes(SECRET + b"\n")
    return tmp_path / "secret"


@pytest.mark.parametrize("saved", [SECRET, SECRET + b"\r\n\r\n", codecs.BOM_UTF8 + SECRET + b" \n"])
def test_a_secret_is_the_same_however_it_was_saved(secret_file, saved):
    secret_file.write_bytes(saved)
    assert device_token(read_secret(secret_file), "meter-1") == TOKEN.decode()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (None, "Cannot read"),
        (b"\n" * 40, "too short"),
        (b"fifteen letters\n", "too short"),
        (bytes(5000), "over 4096"),
        (SECRET.decode().encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_secret_stops_the_start(serve, tmp_path, saved, cause):
    if saved:
        (tmp_path / "secret").write_bytes(saved)
    with pytest.raises(StartupError, match=cause):
        serve(collector(tmp_path), device_secret_file=tmp_path / "secret")


def test_an_app_that_would_ignore_the_secret_does_not_start(serve, secret_file):
    with pytest.raises(StartupError, match="would ignore"):
        serve(echo_app(), device_secret_file=secret_file)


@pytest.mark.parametrize(
    "attempt",
    [
        b"HELLO meter-1\nforged\n",
        b"HELLO meter-1 %s\nforged\n" % TOKEN[:-1],
        b"HELLO meter-1 \xff\nforged\n",
        b"HELLO meter-2 %s\nforged\n" % TOKEN,
        b"HELLO %s meter-1\nforged\n" % TOKEN,
        b"HELLO meter-1 %s extra\nforged\n" % TOKEN,
        b"HELLO meter-1 %s" % TOKEN,
    ],
)
def test_a_failed_login_supersedes_nobody_and_logs_no_token(
    serve, tmp_path, secret_file, caplog, attempt
):
    server = serve(collector(tmp_path), device_secret_file=secret_file)
    real = server.connect()
    assert real.ask(b"hello  meter-1 %s\r" % TOKEN.upper()) == b"OK"
    other = server.connect()
    other.send(attempt)
    [reply] = other.finish().splitlines()
    assert reply.startswith(b"ERR")
    server.expect(connections=1)
    assert real.ask(b"real") == b"OK"
    assert stored(tmp_path) == [("meter-1", "real")]
    assert caplog.records
    assert TOKEN[:16].decode() not in caplog.text.lower()


@pytest.mark.parametrize(
    "again",
    [
        b"HELLO meter-1 %s\n",
        b"HELLO meter-1 %s",
        b"HELLO meter-2 %s\nHELLO meter-1 " + TOKEN + b"\n",
        b"HELLO %s\n",
        b"21.HELLO meter-1 %s\n",
    ],
)
def test_the_token_of_a_second_hello_is_neither_stored_nor_logged(
    serve, tmp_path, secret_file, caplog, again
):
    peer = serve(collector(tmp_path), device_secret_file=secret_file).connect()
    assert peer.ask(b"HELLO meter-1 " + TOKEN) == b"OK"
    peer.send(again % TOKEN)
    assert peer.finish()
    assert stored(tmp_path) == []
    assert TOKEN[:16].decode() not in caplog.text


def test_without_a_secret_the_id_is_the_common_name(serve, tmp_path, tls_settings):
    server = serve(collector(tmp_path), tls_client_ca=write_authority(tmp_path), **tls_settings)
    real, other = (server.connect_tls(client_context(name)) for name in ("meter-1", "meter-2"))
    assert real.ask(b"HELLO meter-1") == b"OK"
    assert b"common name" in other.ask(b"HELLO meter-1")
    assert real.ask(b"21.5") == b"OK"


def test_with_both_the_token_decides(serve, tmp_path, tls_settings, secret_file):
    guards = {"tls_client_ca": write_authority(tmp_path), "device_secret_file": secret_file}
    server = serve(collector(tmp_path), **guards, **tls_settings)
    assert server.connect_tls(client_context("meter-1")).ask(b"HELLO meter-1").startswith(b"ERR")
    assert server.connect_tls(client_context("gateway")).ask(b"HELLO meter-1 " + TOKEN) == b"OK"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "fe80::1%eth0"])
def test_an_address_beyond_loopback_needs_a_guard(host, secret_file):
    for unguarded in {}, {"tls_cert": "cert.pem"}:
        with pytest.raises(StartupError, match="--allow-anonymous"):
            HelloCheck().set_up(Settings(**unguarded), ["127.0.0.1", host])
    HelloCheck().set_up(Settings(), ["127.0.0.2", "::1"])
    HelloCheck().set_up(Settings(allow_anonymous="yes"), [host])
    HelloCheck().set_up(Settings(device_secret_file=secret_file), [host])
    HelloCheck().set_up(Settings(tls_cert="cert.pem", tls_client_ca="ca.pem"), [host])


def test_the_token_command(tmp_path, secret_file):
    done = run("token", "meter-1", "--device-secret-file", secret_file, cwd=tmp_path)
    assert done.stdout == TOKEN.decode() + "\n"
    done = run("token", "a b", cwd=tmp_path, env={"BUCKETWHEEL_DEVICE_SECRET_FILE": "secret"})
    assert (done.returncode, done.stdout) == (1, "")
    assert "no spaces" in done.stderr


def test_simulate_reaches_a_collector_with_tls_and_tokens(tmp_path, tls_settings, secret_file):
    secret = "--device-secret-file", secret_file
    tls = "--tls-cert", tls_settings["tls_cert"], "--tls-key", tls_settings["tls_key"]
    with serving(*secret, *tls, cwd=tmp_path) as server:
        load = "--port", server.port, "--devices", 5, "--rate", 50, "--seconds", 0.2, "--seed", 1
        done = run("simulate", *load, *secret, "--tls-ca", write_authority(tmp_path), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len({device for device, _ in stored(tmp_path / "bucketwheel-data")}) == 5
