"""Thread per connection: a frame runs on the thread of the connection that carried it.

The thread starts with its connection and ends after that connection's last turn, or with its
socket if that is closed early. At the limit, further connections wait in the OS queue.
"""

from bucketwheel.fastcore.dispatcher import Desk, Turns
from bucketwheel.fastcore.turn import Turn
from bucketwheel.paradigms.base import Options, Paradigm
from bucketwheel.paradigms.threads import Threads


class ThreadPerConnection(Paradigm):
    """A frame runs on the thread of the connection that carried it."""

    default_threads = 10_000
    one_connection_per_turn = True

    def __init__(self, turns: Turns, threads: Threads, options: Options) -> None:
        super().__init__(turns, threads, options)
        threads.are_many = True
        self._desks: dict[object, Desk] = {}

    def run(self) -> None:
        # This desk owns nothing. It is there to hand out turns that have no connection.
        self.turns.serve(Desk(), self._owner_of)

    def max_logins(self) -> int:
        return self.threads.limit  # A login holds up no thread but its own.

    def room_for_connections(self) -> int:
        return self.threads.room

    def connection_opened(self, connection: object) -> bool:
        desk, name = Desk(), f"connection-{connection}"
        if not self.threads.try_start(self.turns.serve, desk, self._owner_of, name=name):
            return False
        self._desks[connection] = desk
        return True

    def socket_closed(self, connection: object) -> None:
        self.connection_closed(connection)
        self.turns.take_back(connection)

    def connection_closed(self, connection: object) -> None:
        if desk := self._desks.pop(connection, None):
            self.turns.close_desk(desk)

    def _owner_of(self, turn: Turn) -> Desk | None:
        if desk := self._desks.get(turn.connection):
            return desk
        # A call on a device that is offline, or a frame whose socket was closed early.
        self.threads.start(turn.run, counted=False, name="offline-device")
        return None
