"""What is particular to TLS. The contract suite shows that the promises hold over it."""

import codecs
import logging
import socket
import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from bucketwheel.server import App, Lines, StartupError
from bucketwheel.server.net.tls import Certificates
from support.apps import app_with_login, echo, echo_app, note_disconnects
from support.certificates import authority, client_context, write_authority, write_server_files
from support.peer import lines, numbered
from support.waiting import PATIENCE, eventually

each_version = pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])


@pytest.fixture
def server_settings(tls_settings):
    return tls_settings


def common_name(certificate):
    return dict(part[0] for part in certificate["subject"])["commonName"]


@each_version
def test_replies_follow_the_peers_close_notify_and_end_with_ours(serve, gate, version):
    peer = serve(echo_app(gate)).connect_tls(client_context(version=version))
    peer.send_lines(b"wait")
    peer.half_close()
    gate.expect()
    gate.open()
    assert peer.read_to_end() == b"wait\n"
    assert peer.got_close_notify


@each_version
def test_frames_are_still_read_after_our_close_notify(serve, version):
    app = App()
    handled = echo(app)
    peer = serve(app).connect_tls(client_context(version=version))
    peer.send_lines(b"fail")
    assert peer.read_to_end() == b""
    assert peer.got_close_notify
    peer.send_lines(b"later")
    assert eventually(lambda: handled) == [b"later"]


def test_the_answer_to_our_close_notify_is_not_lost_input(serve, caplog):
    app = App()
    app.message(lambda device, frame: device.close())
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"bye")
    peer.read_to_end()
    peer.close()
    server.expect(connections=0, discarded_bytes=0)
    assert not caplog.records


def test_a_sender_that_never_reads_is_sent_nothing_and_loses_nothing(serve):
    app = App()
    app.message(lambda device, frame: None)
    server = serve(app)
    plain = socket.create_connection(("127.0.0.1", server.server.port), PATIENCE)
    with client_context().wrap_socket(plain, server_hostname="localhost") as sender:
        sender.sendall(lines(numbered(10_000, size=200)))
    server.expect(frames=10_000, closes={"eof": 1})


def test_records_split_at_every_byte_give_the_same_frames(serve):
    peer = serve(echo_app()).connect()
    for byte in peer.encrypt(b"one\ntw") + peer.encrypt(b"o\n"):
        peer.send_raw(bytes([byte]))
    assert peer.finish() == b"one\ntwo\n"


@pytest.mark.parametrize("reason", ["eof", "frame-timeout"])
def test_a_cut_record_is_counted_and_logged(serve, caplog, reason):
    server = serve(echo_app(), frame_timeout=0.05 if reason == "frame-timeout" else 60)
    peer = server.connect()
    peer.send_raw(peer.encrypt(b"whole\n") + peer.encrypt(b"lost\nlost\n")[:20])
    if reason == "eof":
        peer.half_close(notify=False)
    assert peer.read_to_end() == b"whole\n"
    server.expect(closes={reason: 1}, discarded_bytes=20)
    eventually(lambda: "discarding 20 bytes" in caplog.text)


def test_a_last_line_is_not_trusted_without_close_notify(serve):
    peer = serve(echo_app(framing=Lines(tail="deliver"))).connect()
    peer.send(b"whole\ncut sho")
    peer.half_close(notify=False)
    assert peer.read_to_end() == b"whole\n"


def test_frames_before_a_damaged_record_are_handled(serve, caplog):
    app = app_with_login()
    handled = echo(app)
    disconnects = note_disconnects(app)
    server = serve(app)
    peer = server.log_in("meter")
    good, damaged = peer.encrypt(b"good\n"), bytearray(peer.encrypt(b"damaged\n"))
    damaged[-1] ^= 1
    peer.send_raw(good + damaged)
    assert eventually(lambda: disconnects) == [("meter", "tls-error")]
    assert handled == [b"good"]
    assert "bad record mac" in caplog.text or "record layer failure" in caplog.text  # Newer OpenSSL


def test_a_peer_without_tls_is_closed_and_its_bytes_are_not_logged(serve, caplog):
    server = serve(echo_app())
    peer = server.connect_plain()
    peer.send_lines(b"password")
    assert b"password" not in peer.read_to_end()
    peer.close()
    server.expect(closes={"tls-error": 1}, frames=0)
    assert "does not seem to speak TLS" in caplog.text
    assert "password" not in caplog.text


def test_probes_log_nothing_and_make_no_device(serve, caplog):
    app = echo_app()
    disconnects = note_disconnects(app)
    server = serve(app)
    server.connect_plain().close()
    server.connect_tls().close()
    server.expect(closes={"eof": 2}, connections=0, devices=0)
    assert not caplog.records and not disconnects


def test_a_stalled_handshake_meets_the_login_timeout(serve):
    server = serve(echo_app(), login_timeout=0.05)
    peer = server.connect_plain()
    peer.send(b"\x16\x03")
    assert peer.read_to_end() == b""
    server.expect(closes={"login-timeout": 1})


def test_what_is_sent_before_the_handshake_arrives_after_it(serve, monkeypatch):
    from bucketwheel.server.devices.connections import Connections

    start = Connections.start
    monkeypatch.setattr(Connections, "start", lambda self, new: (start(self, new), new.send(b"hi")))
    assert serve(echo_app()).connect().read_line() == b"hi"


@each_version
def test_the_connect_hook_sees_the_client_certificate(serve, tmp_path, version):
    app = echo_app()
    app.connect(lambda connection: common_name(connection.certificate).encode())
    server = serve(app, tls_client_ca=write_authority(tmp_path))
    assert server.connect_tls(client_context("meter-1", version=version)).read_line() == b"meter-1"


def test_the_client_ca_may_be_an_intermediate(serve, tmp_path):
    devices = authority().create_child_ca()
    devices.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(echo_app(), tls_client_ca=tmp_path / "ca.pem")
    assert server.connect_tls(client_context("meter-1", devices)).ask(b"hi") == b"hi"


@pytest.mark.parametrize("name", [None, "stranger"])
def test_a_missing_or_foreign_client_certificate_reaches_no_hook(serve, tmp_path, caplog, name):
    app = echo_app()
    greeted = []
    app.connect(greeted.append)
    server = serve(app, tls_client_ca=write_authority(tmp_path))
    with pytest.raises(ssl.SSLError, match="ALERT"):
        server.connect_tls(client_context(name, trustme.CA())).read_line()
    server.expect(closes={"tls-error": 1})
    assert not greeted
    assert ("verify failed" if name else "did not return a certificate") in caplog.text


def test_renewed_files_serve_new_connections_and_spare_old_ones(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO, "bucketwheel")
    server = serve(echo_app(), **write_server_files(tmp_path, "old"))
    old = server.connect()
    write_server_files(tmp_path, "new")
    eventually(lambda: "loaded the renewed" in caplog.text)
    assert common_name(server.connect().server_certificate) == "new"
    assert common_name(old.server_certificate) == "old"
    assert old.ask(b"hello") == b"hello"


def encrypted(key):
    return serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("tls_cert", None, "Cannot read .*cert.pem"),
        ("tls_key", None, "Cannot read .*key.pem"),
        ("tls_client_ca", None, "Cannot read .*ca.pem"),
        ("tls_cert", lambda pem: pem[:200], "cert.pem holds no whole certificate"),
        ("tls_cert", lambda pem: pem + pem[:200], "cert.pem holds no whole certificate"),
        ("tls_client_ca", lambda pem: b"", "ca.pem holds no whole certificate"),
        ("tls_key", lambda pem: pem[:100], "key.pem holds no whole private key"),
        ("tls_key", lambda pem: authority().private_key_pem.bytes(), "is not that of"),
        ("tls_key", encrypted, "is encrypted"),
    ],
)
def test_a_bad_file_stops_a_start_but_not_a_server(serve, tmp_path, caplog, name, spoil, cause):
    files = write_server_files(tmp_path) | {"tls_client_ca": write_authority(tmp_path)}
    running = Certificates(*files.values())
    context, good = running.context, files[name].read_bytes()
    files[name].unlink()
    if spoil:
        files[name].write_bytes(spoil(good))
    with pytest.raises(StartupError, match=cause):
        serve(echo_app(), **files)

    for _ in range(4):
        running.refresh()
    assert running.context is context
    assert caplog.text.count("the old ones stay in use") == 1
    files[name].write_bytes(good)
    for _ in range(2):
        running.refresh()
    assert running.context is not context


def test_one_file_may_hold_both_with_a_bom_and_crlf(serve, tmp_path):
    both = b"".join(path.read_bytes() for path in write_server_files(tmp_path).values())
    (tmp_path / "both.pem").write_bytes(codecs.BOM_UTF8 + both.replace(b"\n", b"\r\n"))
    server = serve(echo_app(), tls_cert=tmp_path / "both.pem", tls_key=None)
    assert server.connect().ask(b"hello") == b"hello"


@pytest.mark.parametrize("name", ["tls_key", "tls_client_ca"])
def test_the_other_files_need_a_certificate(serve, name):
    with pytest.raises(StartupError, match="needs --tls-cert"):
        serve(echo_app(), **{"tls_cert": None, "tls_key": None, name: "some.pem"})


def offering(ciphers):
    """A TLS 1.2 client that offers only these suites."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(ciphers)
    authority().configure_trust(context)
    return context


@pytest.mark.parametrize("suite", ["ECDHE-ECDSA-AES128-CCM", "ECDHE-ECDSA-AES128-CCM8"])
def test_a_meter_that_offers_only_ccm_connects_once_that_is_allowed(serve, suite):
    meter = offering(f"{suite}:@SECLEVEL=0")  # From OpenSSL 3.2, CCM8 needs that level.
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        serve(echo_app()).connect_tls(meter)
    server = serve(echo_app(), tls_ciphers=f"ECDHE+AESGCM:{suite}:@SECLEVEL=0")
    for client in meter, offering("ECDHE+AESGCM"), client_context():
        assert server.connect_tls(client).ask(b"hello") == b"hello"
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        server.connect_tls(offering("ECDHE+CHACHA20"))


@pytest.mark.parametrize("ciphers", ["eNULL", "aNULL"])
def test_no_list_of_ciphers_turns_encryption_or_certificates_off(serve, ciphers):
    server = serve(echo_app(), tls_ciphers="ALL:COMPLEMENTOFALL:@SECLEVEL=0")
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        server.connect_tls(offering(f"{ciphers}:@SECLEVEL=0"))


def test_cipher_names_may_be_typed_in_lower_case_and_with_commas(serve):
    server = serve(echo_app(), tls_ciphers="kECDHE+AESGCM, ecdhe-ecdsa-aes128-ccm, !kRSA")
    assert server.connect_tls(offering("AESCCM")).ask(b"hello") == b"hello"


@pytest.mark.parametrize(
    ("ciphers", "message"),
    [
        ("ECDHE+AESGCM:ECDHE-ECDSA-AES128-CMM", "'ECDHE-ECDSA-AES128-CMM'.*openssl ciphers"),
        ("ECDHE+AESGCM:TLS_AES_128_CCM_SHA256", "'TLS_AES_128_CCM_SHA256'.*TLS 1.2"),
        ("ECDHE+AESGCM:!AES", "leaves no cipher suite"),
        ("eNULL", "leaves no cipher suite"),
    ],
)
def test_ciphers_that_would_be_ignored_stop_the_start(serve, ciphers, message):
    with pytest.raises(StartupError, match=f"--tls-ciphers.*{message}"):
        serve(echo_app(), tls_ciphers=ciphers)


def test_ciphers_need_a_certificate(serve):
    with pytest.raises(StartupError, match="--tls-ciphers needs --tls-cert"):
        serve(echo_app(), tls_cert=None, tls_key=None, tls_ciphers="AESCCM")
