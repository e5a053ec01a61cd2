"""The floor: a native echo with no framing and no handler, whichever is named."""

import socket

from bucketwheel.loadtest.benchmarks import peers
from bucketwheel.loadtest.benchmarks.floor import echo_forever

with socket.create_server((peers.HOST, peers.chosen_port()), backlog=peers.BACKLOG) as listener:
    listener.setblocking(False)
    echo_forever(listener.fileno())
