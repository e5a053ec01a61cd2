"""How a worker accepts from the port that it shares: only its share, and in a known order."""

from collections.abc import Iterator
from contextlib import contextmanager

from bucketwheel.fastcore.accepting import Turnstile
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.supervisor.accept_balancer import Seat
from bucketwheel.server.supervisor.pending_logins import Newcomers


class BalancedAccepting(AcceptPolicy):
    def __init__(self, seat: Seat, newcomers: Newcomers | None) -> None:
        """`newcomers` is None for an app with no login, whose connections need no order."""
        super().__init__(is_port_inherited=True)
        self._seat = seat
        self._newcomers = newcomers

    @property
    def must_empty_queue(self) -> bool:
        return self._seat.is_closing

    def resumed(self) -> None:
        self._seat.sit()

    def paused(self) -> None:
        self._seat.step_aside()

    def allowance(self) -> int:
        return self._seat.allowance()

    def used_allowance(self, count: int) -> None:
        self._seat.took(count)

    @contextmanager
    def accepting(self) -> Iterator[Turnstile | None]:
        if self._newcomers is None:
            yield None
        else:
            with self._newcomers.arriving():
                yield self._seat.turnstile

    def accepted(self, connection: Connection, accepted_at: int) -> None:
        if self._newcomers is not None:
            self._newcomers.add(connection, accepted_at)
