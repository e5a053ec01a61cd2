from types import SimpleNamespace

from support.examples import load, printed


def test_a_unit_that_dials_in_is_polled_and_a_stale_answer_is_not_taken(serve, capsys, monkeypatch):
    monkeypatch.setenv("POLL_SECONDS", "0.01")
    server = serve(load("modbus_polling")["app"])
    unit = server.connect()
    unit.send(b"pump-7\r\n")
    assert unit.read(12) == bytes.fromhex("0001 0000 0006 01 03 006b 0003")
    unit.send(bytes.fromhex("0001 0000 0009 01 03 06 022b 0000 0064"))
    assert unit.read(12) == bytes.fromhex("0002 0000 0006 01 03 006b 0003")
    unit.send(bytes.fromhex("0001 0000 0009 01 03 06 0000 0000 0000"))
    unit.send(bytes.fromhex("0002 0000 0003 01 83 02"))
    assert unit.read(12)[:2] == b"\0\3"
    assert printed(capsys) == [
        {"device": "pump-7", "registers": [555, 0, 100]},
        {"device": "pump-7", "exception": 2},
    ]
    server.expect(discarded_frames=1)


def test_a_modems_heartbeats_between_answers_are_skipped(serve, capsys, monkeypatch):
    monkeypatch.setenv("POLL_SECONDS", "0.01")
    server = serve(load("modbus_polling")["app"])
    unit = server.connect()
    unit.send(b"pump-7\n")
    for heartbeats in b"", b"\xff", b"\xff\xff":
        transaction = unit.read(12)[:2]
        unit.send(heartbeats)
        unit.send(transaction + bytes.fromhex("0000 0009 01 03 06 00ff ffff 0064"))
    unit.read(12)
    assert [line["registers"] for line in printed(capsys)] == [[255, 65535, 100]] * 3
    server.expect(discarded_bytes=0, errors=0)


def test_no_transaction_number_starts_like_a_heartbeat():
    next_transaction, device = load("modbus_polling")["next_transaction"], SimpleNamespace(state={})
    assert {next_transaction(device) >> 8 for _ in range(2**16)} == set(range(0xFF))
