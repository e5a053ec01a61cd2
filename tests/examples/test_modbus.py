import pytest
from pymodbus.client import ModbusTcpClient

from support.examples import converse, load
from support.waiting import PATIENCE

READ = "03 006b 0003"
FIRST_VALUES = "03 06 022b 0000 0064"
ANSWERS = {
    READ: FIRST_VALUES,
    "06 0001 0003": "06 0001 0003",
    "10 0001 0002 04 000a 0102": "10 0001 0002",
    "03 270f 0001": "03 02 0000",
    "03 270f 0002": "83 02",
    "03 ffff 0001": "83 02",
    "06 2710 0001": "86 02",
    "03 0000 0000": "83 03",
    "03 0000 007e": "83 03",
    "03 00": "83 03",
    "06 0001 00": "86 03",
    "10 0001 0002 04 000a": "90 03",
    "10": "90 03",
    "04 0000 0001": "84 01",
}


def frame(transaction, unit, pdu):
    body = bytes([unit]) + bytes.fromhex(pdu)
    return transaction.to_bytes(2) + bytes(2) + len(body).to_bytes(2) + body


@pytest.fixture
def server(serve):
    return serve(load("modbus")["app"])


def test_each_request_gets_its_answer_or_exception(server):
    for request, answer in ANSWERS.items():
        assert converse(server, frame(1, 17, request)) == frame(1, 17, answer), request


def test_pipelined_requests_for_two_units(server):
    replies = converse(server, frame(5468, 17, READ) + frame(7, 2, READ))
    assert replies == frame(5468, 17, FIRST_VALUES) + frame(7, 2, FIRST_VALUES)


def test_each_repeat_of_a_transaction_is_answered(server):
    assert converse(server, *[frame(1, 17, READ)] * 4) == frame(1, 17, FIRST_VALUES) * 4


def test_rtu_on_the_tcp_port_is_closed_at_once(server, caplog):
    peer = server.connect()
    peer.send(bytes.fromhex(f"11 {READ} 7687"))
    assert peer.read_to_end() == b""
    assert "another protocol" in caplog.text
    server.expect(frames=0)


def test_pymodbus_reads_what_another_client_wrote_to_that_unit(server):
    def client():
        return ModbusTcpClient("127.0.0.1", port=server.server.port, timeout=PATIENCE)

    with client() as writer:
        assert not writer.write_register(107, 1, device_id=5).isError()
        assert not writer.write_registers(109, [2, 65535], device_id=5).isError()
    with client() as reader:
        read = reader.read_holding_registers
        assert read(107, count=4, device_id=5).registers == [1, 0, 2, 65535]
        assert read(107, count=4, device_id=6).registers == [555, 0, 100, 0]
        assert read(65535, device_id=5).exception_code == 2
