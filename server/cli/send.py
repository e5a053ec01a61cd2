"""bucketwheel send: one command to one device of a running server."""

import sys

from bucketwheel.clients.admin import LONGEST_WAIT_SECONDS
from bucketwheel.server.cli.remote import NEARBY, Switch, Target, reaching
from bucketwheel.server.logs import printable

WAIT_SECONDS = 10.0


def send(
    id: str,
    text: str,
    /,
    *,
    hex: Switch = False,
    wait: Switch = False,
    match: str | None = None,
    timeout: float | None = None,
    target: Target = NEARBY,
) -> None:
    """Send a device one frame now. An offline device is an error: nothing is queued.

    Parameters
    ----------
    id
        The device, as `bucketwheel devices` lists it.
    text
        The frame, to which the app's framing adds its markers, such as a line ending.
    hex
        TEXT, `--match` and the answer are in hex.
    wait
        Print the device's next frame. It may be telemetry, so the app's handler gets it too.
    match
        Wait for the first frame that starts with this. It skips the handler, and gets no reply.
    timeout
        Wait this many seconds for the answer, and not 10.
    """
    if timeout is None and (wait or match is not None):
        timeout = WAIT_SECONDS
    if timeout is not None and not 0 < timeout <= LONGEST_WAIT_SECONDS:
        sys.exit(f"bucketwheel: --timeout must be above 0 and at most {LONGEST_WAIT_SECONDS} s.")
    with reaching(target) as server:
        try:
            data = _as_bytes(text, hex)
            prefix = None if match is None else _as_bytes(match, hex)
        except ValueError as error:
            sys.exit(f"bucketwheel: {error}")
        answer = server.send(id, data, wait=timeout, match=prefix)
        if answer is None:
            print(f"Sent to {printable(id)}.")
        else:
            print(answer.hex() if hex else printable(answer.decode(errors="backslashreplace")))


def _as_bytes(text: str, hex: bool) -> bytes | str:
    try:
        return bytes.fromhex(text) if hex else text.encode().decode()
    except ValueError:
        rule = "pairs of hex digits, such as 01ff" if hex else "UTF-8: use --hex"
        raise ValueError(f"{text!r:.80} is not {rule}.") from None
