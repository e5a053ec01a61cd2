"""Poll Modbus TCP units that dial in, as those behind a mobile network's NAT must.

    bucketwheel serve examples/modbus_polling.py

A unit's modem opens the connection, and sends its name on one line. From then on the server is the
Modbus client: it reads holding registers, and prints them as a line of JSON.

    transaction (2) | 00 00 | length (2) | unit, function, data

Between answers a modem may send heartbeats, to keep its NAT entry. They are skipped.
"""

import json
import os
import struct
import threading

from bucketwheel.server import Accept, App, Connection, Device, LengthField, Lines

SECONDS = float(os.environ.get("POLL_SECONDS", "5"))
UNIT, FIRST_REGISTER, REGISTERS = 1, 107, 3
READ = 3
HEARTBEAT = b"\xff"
TRANSACTIONS = 0xFF00  # An answer with a higher number would start like a heartbeat.

app = App(LengthField(offset=4, size=2, magic=(2, b"\0\0"), keepalive=HEARTBEAT, max_size=260))
printing = threading.Lock()


@app.login(framing=Lines())
def register(connection: Connection, frame: bytes) -> Accept:
    return Accept(frame.decode())


@app.message
def unasked(device: Device, frame: bytes) -> None:
    device.discard(frame, "it answers no open request")


@app.every(SECONDS)
def read_registers(device: Device) -> None:
    # Each request has a new number, so that a late answer cannot pass for this one's.
    transaction = device.call(next_transaction)
    request = struct.pack(">3H2B2H", transaction, 0, 6, UNIT, READ, FIRST_REGISTER, REGISTERS)
    answer = device.ask(request, match=lambda frame: frame[:2] == request[:2], timeout=3)
    outcome: dict[str, object]
    if answer[6:9] == bytes([UNIT, READ, 2 * REGISTERS]):
        outcome = {"registers": struct.unpack(f">{REGISTERS}H", answer[9:])}
    elif answer[6:8] == bytes([UNIT, READ | 0x80]):
        outcome = {"exception": answer[8]}
    else:
        raise ValueError(f"{answer.hex()} is no answer to a read")
    with printing:
        print(json.dumps({"device": device.id, **outcome}), flush=True)


def next_transaction(device: Device) -> int:
    number: int = (device.state.get("transaction", 0) + 1) % TRANSACTIONS
    device.state["transaction"] = number
    return number
