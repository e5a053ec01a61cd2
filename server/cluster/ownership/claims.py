"""This node's claims on one device, and every step that they take. It runs on the node's loop.

    unwritten --> waiting --> held --> leaving --> left
       |             |         ^   (a newer ticket is behind it)
       |             '---------'  (each ticket before it has gone)
       '--> any of them is lost if the lease ends, and another node has claimed the device since

advance() compares the claims with the mirror's record and acts here. write() says what the record
needs. Neither depends on the outcome of an earlier write, which may never be known.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import partial
from itertools import count

from bucketwheel.server.clock import now
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.ownership.gate import LOST, Gates
from bucketwheel.server.cluster.records import NEW_LOGIN, NOBODY, Record, Ticket, encode_record
from bucketwheel.server.cluster.store.base import Delete, Put, Swap
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.login import Login
from bucketwheel.server.errors import Superseded

SHORTEST_HOLD_SECONDS = 1.0  # Under identify, so that two busy sockets do not thrash.
# A device may have given up on a login this old, and have logged in elsewhere since.
LATE_SECONDS = 1.0
POLL_SECONDS = 0.01  # For the handlers of an unordered app to end.
MAX_TICKETS = 100  # Past this, a login waits for its reply.


class Stage(IntEnum):
    UNWRITTEN = auto()
    WAITING = auto()
    HELD = auto()
    LEAVING = auto()
    LEFT = auto()


@dataclass(eq=False, slots=True)
class Claim:
    serial: int
    arrived_at: float  # Of the login, or of the frame, that asked for it.
    login: Login | None  # Until its frames are let in.
    device: Device | None  # For a login, once it is seated.
    stage: Stage = Stage.UNWRITTEN
    revision: int = 0
    held_at: float = 0
    is_late: bool = False  # A login that a newer one had beaten.
    is_lost: bool = False


@dataclass(slots=True)
class Seat:
    """The connection of this node's latest login with the id."""

    connection: Connection
    device: Device
    number: int
    revision: int
    lease: int  # Under which it was last seen to be the newest.


@dataclass
class Context:
    """What all the holdings of a node share."""

    node: Node
    gates: Gates
    shares_sockets: bool  # Under identify.
    # From any thread: call the function, if there is one, and then advance that id.
    post: Callable[[str, Callable[[], None] | None], None]
    leases: set[int] = field(default_factory=set)  # All that this node has had.
    rejoined_at: float = 0
    serials: Iterator[int] = field(default_factory=lambda: count(1))


class Holding:
    __slots__ = ("_claims", "_context", "_device", "_id", "_seat", "_unseated")

    def __init__(self, id: str, context: Context) -> None:
        self._id = id
        self._context = context
        self._claims: list[Claim] = []  # Oldest first. Only the first can be held.
        self._device: Device | None = None  # Until it is forgotten.
        self._seat: Seat | None = None
        self._unseated: tuple[Connection, ...] = ()  # Whose last frames may yet come.

    @property
    def is_waiting(self) -> bool:
        return bool(self._claims) and self._claims[0].stage is Stage.WAITING

    @property
    def is_empty(self) -> bool:
        return not (self._claims or self._seat)

    def add_login(self, login: Login, arrived_at: float) -> None:
        self._claims.append(Claim(next(self._context.serials), arrived_at, login, None))

    def want(self, device: Device, arrived_at: float) -> None:
        """It has a frame that no login has claimed it for. Such a claim unseats nobody."""
        self._device = device
        if not any(claim.device and claim.stage <= Stage.HELD for claim in self._claims):
            self._claims.append(Claim(next(self._context.serials), arrived_at, None, device))

    def forget(self, device: Device) -> None:
        for claim in self._claims:
            if claim.device is device:
                claim.stage, claim.device = Stage.LEFT, None
        if self._seat and self._seat.device is device:
            self._seat = None
        if self._device is device:
            self._device = None

    def advance(self) -> float | None:
        """Returns after how many seconds to call again, even if nothing has changed."""
        record = self._record()
        seated = []
        for claim in list(self._claims):
            if login := self._check(claim, record):
                seated.append(login)
            if claim.stage is Stage.UNWRITTEN and not claim.is_lost:
                break  # They are written in order, and there may be thousands behind it.
        self._note_rivals(record)
        self._check_seat(record)
        pause = None
        while self._claims:
            first = self._claims[0]
            if first.stage is Stage.WAITING and self._is_free(first, record):
                self._grant(first, record)
            if first.stage is Stage.HELD:
                pause = self._leave_if_wanted(first, record)
            if first.stage is not Stage.LEFT:
                break
            if first.device is not None and self._context.gates.is_running(first.device):
                pause = POLL_SECONDS
                break
            self._remove(first, record)
        if self._seat and not (self._claims or self._context.shares_sockets):
            self._take_back(self._seat)
        self._tell_gate(record)
        for login in seated:
            login.send_reply()  # Last, so that a device that has its reply is held, if it can be.
        return pause

    def write(self) -> Swap | None:
        context, record = self._context, self._record()
        lease = context.node.lease.id
        ours = {claim.serial for claim in self._claims if not claim.is_lost}
        tickets, is_stale = [], False
        for ticket in record.tickets:
            if ticket.lease in context.leases and ticket.serial in ours:
                tickets.append(Ticket(lease, ticket.serial, ticket.revision))
                is_stale |= ticket.lease != lease
            elif ticket.lease == lease:
                is_stale = True
            elif context.node.may_be_working(ticket.lease):
                tickets.append(ticket)

        login = record.login, record.accepted_at
        new = next((each for each in self._claims if each.stage is Stage.UNWRITTEN), None)
        if new is not None and len(tickets) < MAX_TICKETS:
            tickets.append(Ticket(lease, new.serial))
            if new.login is not None and self._is_newest(new.login, new.arrived_at, record):
                login = NEW_LOGIN, new.login.accepted_at
        elif not is_stale:
            return None
        elif record.tickets[-1].lease != lease and (
            not tickets or tickets[-1].revision != record.newest
        ):
            tickets.append(record.tickets[-1])
        key = context.node.devices.key(self._id)
        change = Put(key, encode_record(Record(tuple(tickets), *login))) if tickets else Delete(key)
        return Swap({key: record.modified}, [change])

    def _record(self) -> Record:
        return self._context.node.devices.rows.get(self._id, NOBODY)

    def _ticket(self, claim: Claim, record: Record) -> Ticket | None:
        for ticket in record.tickets:
            if ticket.serial == claim.serial and ticket.lease in self._context.leases:
                return ticket
        return None

    def _has_rival(self, record: Record, since: int) -> bool:
        leases = self._context.leases
        return any(each.revision > since and each.lease not in leases for each in record.tickets)

    def _is_newest(self, login: Login, arrived_at: float, record: Record) -> bool:
        """As far as anyone can tell."""
        if self._seat and self._seat.number > login.number:
            return False
        node = self._context.node
        if now() - arrived_at < LATE_SECONDS:
            return True
        is_from_our_port = any(
            each.revision == record.login and node.is_sibling(node.members.get(each.lease))
            for each in record.tickets
        )
        return (
            record.login <= node.mirror.revision_at(arrived_at)
            or (is_from_our_port and record.accepted_at < login.accepted_at)
            or (self._seat is not None and self._seat.revision == record.login)
            or not any(ticket.lease in node.members for ticket in record.tickets)
        )

    def _check(self, claim: Claim, record: Record) -> Login | None:
        """See whether it has been written, or lost. Returns its login if that is seated now."""
        if claim.is_lost or claim.stage is Stage.LEFT:
            return None
        context = self._context
        ticket = self._ticket(claim, record)
        if ticket is not None:
            is_lost = ticket.lease != context.node.lease.id and self._has_rival(
                record, ticket.revision
            )
        elif claim.stage is Stage.UNWRITTEN:
            is_lost = claim.arrived_at < context.rejoined_at and self._has_rival(
                record, context.node.mirror.revision_at(claim.arrived_at)
            )
        else:
            is_lost = True
        if is_lost:
            self._lose(claim)
        elif ticket is not None and claim.stage is Stage.UNWRITTEN:
            claim.stage, claim.revision = Stage.WAITING, ticket.revision
            context.gates.counts.add("claims")
            if claim.login is not None:
                self._seat_login(claim, claim.login, record)
                return claim.login
        return None

    def _seat_login(self, claim: Claim, login: Login, record: Record) -> None:
        claim.device = self._device = login.seat()
        if record.login < claim.revision:  # It came too late to win. Its frames are still handled.
            claim.is_late = True
            self._unseat(login.connection)
            return
        if self._seat:
            self._unseat(self._seat.connection)
        lease = self._context.node.lease.id
        self._seat = Seat(login.connection, claim.device, login.number, claim.revision, lease)

    def _check_seat(self, record: Record) -> None:
        if (seat := self._seat) is None:
            return
        lease = self._context.node.lease.id
        was_away = seat.lease != lease
        # A record that has forgotten our login may have had a newer one, and forgotten that too.
        if record.login > seat.revision or (was_away and record.login < seat.revision):
            if was_away:
                self._context.gates.refuse(seat.device, seat.connection)
            seat.connection._note_superseded_by("a peer of another node")
            self._unseat(seat.connection)
            self._seat = None
        seat.lease = lease

    def _unseat(self, connection: Connection) -> None:
        connection._when_input_ends(partial(self._context.post, self._id, None))
        connection._channel.hand_over(None)
        still_reading = (each for each in self._unseated if each._channel.can_receive)
        self._unseated = (*still_reading, connection)

    def _take_back(self, seat: Seat) -> None:
        """A late login has had its frames handled. Polls and jobs need the device back here."""
        if seat.connection._channel.can_receive:
            self.want(seat.device, now())

    def _lose(self, claim: Claim) -> None:
        gates, device, login = self._context.gates, claim.device, claim.login
        claim.is_lost, claim.login = True, None
        if device is None:
            assert login is not None
            login.turn_away(Superseded(LOST))
        else:
            gates.refuse(device, None)
            if login is not None:
                gates.refuse(device, login.connection)
                self._unseat(login.connection)
                login.let_in()
        if device is not None and claim.stage >= Stage.HELD:
            gates.lose(device)
            for connection in self._unseated:
                if not self._is_held_back(connection):
                    gates.refuse(device, connection)
            self._leave(claim, device)
        else:
            self._claims.remove(claim)
            if device is not None and claim.stage is Stage.WAITING:
                self._drop_inheritance(device)

    def _drop_inheritance(self, device: Device) -> None:
        """The state may have been kept for a claim that is now lost."""
        if self._claims and self._claims[0].stage >= Stage.HELD:
            self._claims[0].is_lost |= self._claims[0].stage is Stage.LEFT  # It goes with that.
        else:
            device.state = {}

    def _is_free(self, claim: Claim, record: Record) -> bool:
        node = self._context.node
        for ticket in record.tickets:
            if ticket.lease == node.lease.id:
                if ticket.serial == claim.serial:
                    return True
            elif node.may_be_working(ticket.lease) and ticket.lease not in self._context.leases:
                return False
        return False

    def _grant(self, claim: Claim, record: Record) -> None:
        assert claim.device is not None
        self._note_rivals(record)
        claim.stage, claim.held_at = Stage.HELD, now()
        self._context.gates.open(claim.device, self._context.node.lease.origin + claim.revision)
        if claim.login is not None:
            claim.login.let_in()
            claim.login = None

    def _leave_if_wanted(self, claim: Claim, record: Record) -> float | None:
        if record.newest == claim.revision:
            return None
        wait = claim.held_at + SHORTEST_HOLD_SECONDS - now()
        is_done = claim.is_late or record.login > claim.revision  # Its socket is closing.
        if wait > 0 and self._context.shares_sockets and not is_done:
            return wait
        for connection in self._unseated:
            if connection._channel.can_receive and not self._is_held_back(connection):
                return None
        assert claim.device is not None
        self._leave(claim, claim.device)
        return None

    def _is_held_back(self, connection: Connection) -> bool:
        """Whether its frames are for a later claim."""
        return any(each.login and each.login.connection is connection for each in self._claims)

    def _leave(self, claim: Claim, device: Device) -> None:
        def has_left() -> None:
            claim.stage = Stage.LEFT

        if claim.stage is Stage.HELD:
            claim.stage = Stage.LEAVING
            self._context.gates.shut(device, lambda: self._context.post(self._id, has_left))

    def _remove(self, claim: Claim, record: Record) -> None:
        self._claims.remove(claim)
        self._unseated = tuple(each for each in self._unseated if each._channel.can_receive)
        if claim.device is None:
            return
        following = next((each for each in record.tickets if each.revision > claim.revision), None)
        if claim.is_lost or following is None or following.lease not in self._context.leases:
            claim.device.state = {}
            self._context.gates.counts.add("handovers")

    def _first_ticket(self, record: Record) -> Ticket | None:
        first = next((each for each in self._claims if each.device is self._device), None)
        return None if first is None or first.is_lost else self._ticket(first, record)

    def _note_rivals(self, record: Record) -> None:
        """For the disconnect hook. So before any step that lets a connection close."""
        if self._device is not None:
            ticket = self._first_ticket(record)
            since = ticket.revision if ticket else 0
            self._device._set_wanted_elsewhere(self._has_rival(record, since))

    def _tell_gate(self, record: Record) -> None:
        if (device := self._device) is None:
            return
        ticket = self._first_ticket(record)
        self._context.gates.note(
            device,
            is_claimed=any(c.device is device and c.stage < Stage.HELD for c in self._claims),
            is_unconfirmed=ticket is not None and ticket.lease != self._context.node.lease.id,
        )
