"""Server.send in a cluster, where the device's socket may be on any node."""

from bucketwheel.fastcore import Raw
from bucketwheel.server.cluster.admin import finding
from bucketwheel.server.cluster.admin.handlers import SEND, Answers, Frame
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.cluster.store.base import Unreachable
from bucketwheel.server.devices.connection import sent_commands
from bucketwheel.server.errors import RequestError


def send_anywhere(peers: Peers, answers: Answers, id: str, data: bytes) -> None:
    """From any thread but the node's. It blocks only if the socket is on another node."""
    if device := answers.to_command(id):
        device.send(data)
        return
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a frame must be bytes, not {type(data).__name__}")
    frame = Frame(id, bytes(data), isinstance(data, Raw))
    try:
        peers.node.run(lambda: finding.send(peers, id, SEND, frame))
    except Unreachable as error:
        raise ConnectionError(f"cannot send to {id!r}: {error}") from None
    except RequestError as error:
        sent_commands.count += isinstance(error, finding.MaybeSent)
        if error.status == 404:
            raise ConnectionError(f"cannot send to {id!r}: it is offline, and not known") from None
        raise (ValueError if error.status == 400 else ConnectionError)(str(error)) from None
    sent_commands.count += 1
