"""This node's claims on one device, and every step that they take. It runs on the node's loop.

    unwritten --> waiting --> held --> leaving --> left
       |             |         ^   (a newer ticket is behind it)
       |             '---------'  (each ticket before it has gone)
       '--> any of them is lost if the lease ends, and another node has claimed the device since

advance() compares the claims with the record in the watch cache, and acts locally. write() says
what the record needs. Neither depends on the outcome of an earlier write, which may never be known.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import partial
from itertools import count

from bucketwheel.fastcore.clock import now
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.ownership.gate import LOST, FrameGate
from bucketwheel.server.cluster.records import NEW_LOGIN, NOBODY, ClaimRecord, Ticket, encode_record
from bucketwheel.server.cluster.store import Delete, Put, Transaction
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.login import Login
from bucketwheel.server.errors import Superseded

SHORTEST_HOLD_SECONDS = 1.0  # Under identify, so that two busy sockets do not thrash.
# A device may have given up on a login this old, and have logged in elsewhere since.
LATE_SECONDS = 1.0
POLL_SECONDS = 0.01  # For the handlers of an unordered app to end.
MAX_TICKETS = 100  # Past this, a login waits for its reply.
PROVED_ELSEWHERE = "a device has proved this id on another listener, and this one checks none"


class ClaimStage(IntEnum):
    UNWRITTEN = auto()
    WAITING = auto()
    HELD = auto()
    LEAVING = auto()
    LEFT = auto()


@dataclass(eq=False, slots=True)
class LocalClaim:
    serial: int
    arrived_at: float  # Of the login, or of the frame, that asked for it.
    login: Login | None  # Until its frames are let in.
    device: Device | None  # For a login, None until it is attached.
    stage: ClaimStage = ClaimStage.UNWRITTEN
    revision: int = 0
    held_at: float = 0
    is_late: bool = False  # A login that a newer one had beaten.
    is_lost: bool = False

    @property
    def is_authenticated(self) -> bool:
        claimant = self.login.connection if self.login else self.device
        return claimant is not None and claimant._is_authenticated


@dataclass(slots=True)
class CurrentLogin:
    """The connection of this node's latest login with the id."""

    connection: Connection
    device: Device
    number: int
    revision: int
    lease: int  # Under which it was last seen to be the newest.


@dataclass
class Context:
    """What the claims on all devices share."""

    node: Node
    gate: FrameGate
    # From any thread: call the function, if there is one, and then advance that id.
    post: Callable[[str, Callable[[], None] | None], None]
    leases: set[int] = field(default_factory=set)  # All that this node has had.
    rejoined_at: float = 0
    serials: Iterator[int] = field(default_factory=lambda: count(1))


def is_authenticated(record: ClaimRecord, node: Node) -> bool:
    """Whether the device has proved its id, and a living node still knows it."""
    return bool(record.authenticated) and any(node.may_be_working(x.lease) for x in record.tickets)


class DeviceClaims:
    __slots__ = ("_claims", "_context", "_current_login", "_device", "_id", "_superseded")

    def __init__(self, id: str, context: Context) -> None:
        self._id = id
        self._context = context
        self._claims: list[LocalClaim] = []  # Oldest first. Only the first can be held.
        self._device: Device | None = None  # Until it is forgotten.
        self._current_login: CurrentLogin | None = None
        self._superseded: tuple[Connection, ...] = ()  # Whose last frames may yet come.

    @property
    def is_waiting(self) -> bool:
        return bool(self._claims) and self._claims[0].stage is ClaimStage.WAITING

    @property
    def is_empty(self) -> bool:
        return not (self._claims or self._current_login)

    @property
    def _shares_sockets(self) -> bool:
        return self._device is not None and self._device._shares_sockets

    def add_login(self, login: Login, arrived_at: float) -> None:
        self._claims.append(LocalClaim(next(self._context.serials), arrived_at, login, None))

    def want(self, device: Device, arrived_at: float) -> None:
        """Claim the device for a frame that came with no login. This supersedes no connection."""
        self._device = device
        if not any(claim.device and claim.stage <= ClaimStage.HELD for claim in self._claims):
            self._claims.append(LocalClaim(next(self._context.serials), arrived_at, None, device))

    def forget(self, device: Device) -> None:
        for claim in self._claims:
            if claim.device is device:
                claim.stage, claim.device = ClaimStage.LEFT, None
        if self._current_login and self._current_login.device is device:
            self._current_login = None
        if self._device is device:
            self._device = None

    def advance(self) -> float | None:
        """Returns after how many seconds to call again, even if nothing has changed."""
        record = self._record()
        logged_in = []
        for claim in list(self._claims):
            if login := self._check(claim, record):
                logged_in.append(login)
            if claim.stage is ClaimStage.UNWRITTEN and not claim.is_lost:
                break  # They are written in order, and there may be thousands behind it.
        self._note_other_claims(record)
        self._check_current_login(record)
        if self._device is not None and is_authenticated(record, self._context.node):
            self._context.gate.note_authenticated(self._device)
        pause = None
        while self._claims:
            first = self._claims[0]
            if first.stage is ClaimStage.WAITING and self._is_free(first, record):
                self._grant(first, record)
            if first.stage is ClaimStage.HELD:
                pause = self._leave_if_wanted(first, record)
            if first.stage is not ClaimStage.LEFT:
                break
            if first.device is not None and self._context.gate.is_running(first.device):
                pause = POLL_SECONDS
                break
            self._remove(first, record)
        if self._current_login and not (self._claims or self._shares_sockets):
            self._take_back(self._current_login)
        self._tell_gate(record)
        for login in logged_in:
            login.send_reply()  # Last, so that a device that has its reply is held, if it can be.
        return pause

    def write(self) -> Transaction | None:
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
        authenticated = is_authenticated(record, context.node)
        new = next((each for each in self._claims if each.stage is ClaimStage.UNWRITTEN), None)
        if new is not None and len(tickets) < MAX_TICKETS:
            tickets.append(Ticket(lease, new.serial))
            authenticated |= new.is_authenticated
            if new.login is not None and self._is_newest(new.login, new.arrived_at, record):
                login = NEW_LOGIN, new.login.accepted_at
        elif not is_stale:
            return None
        elif record.tickets[-1].lease != lease and (
            not tickets or tickets[-1].revision != record.newest
        ):
            tickets.append(record.tickets[-1])
        key = context.node.devices.key(self._id)
        changed = ClaimRecord(tuple(tickets), *login, int(authenticated))
        change = Put(key, encode_record(changed)) if tickets else Delete(key)
        return Transaction({key: record.modified}, [change])

    def _record(self) -> ClaimRecord:
        return self._context.node.devices.rows.get(self._id, NOBODY)

    def _ticket(self, claim: LocalClaim, record: ClaimRecord) -> Ticket | None:
        for ticket in record.tickets:
            if ticket.serial == claim.serial and ticket.lease in self._context.leases:
                return ticket
        return None

    def _has_other_claim(self, record: ClaimRecord, since: int) -> bool:
        leases = self._context.leases
        return any(each.revision > since and each.lease not in leases for each in record.tickets)

    def _is_newest(self, login: Login, arrived_at: float, record: ClaimRecord) -> bool:
        """Whether no newer login for the device is known, on this node or another."""
        if self._current_login and self._current_login.number > login.number:
            return False
        node = self._context.node
        if now() - arrived_at < LATE_SECONDS:
            return True
        is_from_our_port = any(
            each.revision == record.login and node.is_sibling(node.members.get(each.lease))
            for each in record.tickets
        )
        return (
            record.login <= node.cache.revision_at(arrived_at)
            or (is_from_our_port and record.accepted_at < login.accepted_at)
            or (self._current_login is not None and self._current_login.revision == record.login)
            or not any(ticket.lease in node.members for ticket in record.tickets)
        )

    def _check(self, claim: LocalClaim, record: ClaimRecord) -> Login | None:
        """See whether the claim is now written, or lost. Returns its login if that was attached."""
        if claim.is_lost or claim.stage is ClaimStage.LEFT:
            return None
        context = self._context
        ticket = self._ticket(claim, record)
        if ticket is not None:
            is_lost = ticket.lease != context.node.lease.id and self._has_other_claim(
                record, ticket.revision
            )
        elif claim.stage is ClaimStage.UNWRITTEN:
            # Its node had not yet seen, when the hook returned, that the id was proved elsewhere.
            if claim.login and is_authenticated(record, context.node) > claim.is_authenticated:
                self._lose(claim, PROVED_ELSEWHERE)
                return None
            is_lost = claim.arrived_at < context.rejoined_at and self._has_other_claim(
                record, context.node.cache.revision_at(claim.arrived_at)
            )
        else:
            is_lost = True
        if is_lost:
            self._lose(claim)
        elif ticket is not None and claim.stage is ClaimStage.UNWRITTEN:
            claim.stage, claim.revision = ClaimStage.WAITING, ticket.revision
            context.gate.counts.add("claims")
            if claim.login is not None:
                self._attach_login(claim, claim.login, record)
                return claim.login
        return None

    def _attach_login(self, claim: LocalClaim, login: Login, record: ClaimRecord) -> None:
        claim.device = self._device = login.attach()
        if record.login < claim.revision:  # It came too late to win. Its frames are still handled.
            claim.is_late = True
            self._supersede(login.connection)
            return
        if self._current_login:
            self._supersede(self._current_login.connection)
        lease = self._context.node.lease.id
        self._current_login = CurrentLogin(
            login.connection, claim.device, login.number, claim.revision, lease
        )

    def _check_current_login(self, record: ClaimRecord) -> None:
        if (current := self._current_login) is None:
            return
        lease = self._context.node.lease.id
        was_away = current.lease != lease
        # A record that has forgotten our login may have had a newer one, and forgotten that too.
        if record.login > current.revision or (was_away and record.login < current.revision):
            if was_away:
                self._context.gate.refuse(current.device, current.connection)
            current.connection._note_superseded_by("a peer of another node")
            self._supersede(current.connection)
            self._current_login = None
        current.lease = lease

    def _supersede(self, connection: Connection) -> None:
        connection._when_input_ends(partial(self._context.post, self._id, None))
        connection._outbound.hand_over(None)
        still_reading = (each for each in self._superseded if each._outbound.can_receive)
        self._superseded = (*still_reading, connection)

    def _take_back(self, current: CurrentLogin) -> None:
        """A late login has had its frames handled. Polls and jobs need the device back here."""
        if current.connection._outbound.can_receive:
            self.want(current.device, now())

    def _lose(self, claim: LocalClaim, cause: str = LOST) -> None:
        gate, device, login = self._context.gate, claim.device, claim.login
        claim.is_lost, claim.login = True, None
        if device is None:
            assert login is not None
            login.reject(Superseded(cause))
        else:
            gate.refuse(device, None)
            if login is not None:
                gate.refuse(device, login.connection)
                self._supersede(login.connection)
                login.resume_reading()
        if device is not None and claim.stage >= ClaimStage.HELD:
            gate.lose(device)
            for connection in self._superseded:
                if not self._is_held_back(connection):
                    gate.refuse(device, connection)
            self._leave(claim, device)
        else:
            self._claims.remove(claim)
            if device is not None and claim.stage is ClaimStage.WAITING:
                self._drop_state(device)

    def _drop_state(self, device: Device) -> None:
        """Clear device.state, which may have been kept for a claim that is now lost."""
        if self._claims and self._claims[0].stage >= ClaimStage.HELD:
            # _remove() clears the state when it removes a lost claim.
            self._claims[0].is_lost |= self._claims[0].stage is ClaimStage.LEFT
        else:
            device.state = {}

    def _is_free(self, claim: LocalClaim, record: ClaimRecord) -> bool:
        node = self._context.node
        for ticket in record.tickets:
            if ticket.lease == node.lease.id:
                if ticket.serial == claim.serial:
                    return True
            elif node.may_be_working(ticket.lease) and ticket.lease not in self._context.leases:
                return False
        return False

    def _grant(self, claim: LocalClaim, record: ClaimRecord) -> None:
        assert claim.device is not None
        self._note_other_claims(record)
        claim.stage, claim.held_at = ClaimStage.HELD, now()
        gate = self._context.gate
        if claim.login is None:  # Before the gate opens, while a waiting announcement still shows.
            gate.announcer.announce_again(claim.device)
        gate.open(claim.device, self._context.node.lease.origin + claim.revision)
        if claim.login is not None:
            gate.announcer.announce(claim.device, claim.login.connection)
            claim.login.resume_reading()
            claim.login = None

    def _leave_if_wanted(self, claim: LocalClaim, record: ClaimRecord) -> float | None:
        if record.newest == claim.revision:
            return None
        wait = claim.held_at + SHORTEST_HOLD_SECONDS - now()
        is_done = claim.is_late or record.login > claim.revision  # Its socket is closing.
        if wait > 0 and self._shares_sockets and not is_done:
            return wait
        for connection in self._superseded:
            if connection._outbound.can_receive and not self._is_held_back(connection):
                return None
        assert claim.device is not None
        self._leave(claim, claim.device)
        return None

    def _is_held_back(self, connection: Connection) -> bool:
        """Whether its frames are for a later claim."""
        return any(each.login and each.login.connection is connection for each in self._claims)

    def _leave(self, claim: LocalClaim, device: Device) -> None:
        def has_left() -> None:
            claim.stage = ClaimStage.LEFT

        if claim.stage is ClaimStage.HELD:
            claim.stage = ClaimStage.LEAVING
            self._context.gate.shut(device, lambda: self._context.post(self._id, has_left))

    def _remove(self, claim: LocalClaim, record: ClaimRecord) -> None:
        self._claims.remove(claim)
        self._superseded = tuple(each for each in self._superseded if each._outbound.can_receive)
        if claim.device is None:
            return
        following = next((each for each in record.tickets if each.revision > claim.revision), None)
        if claim.is_lost or following is None or following.lease not in self._context.leases:
            claim.device.state = {}
            self._context.gate.counts.add("handovers")

    def _first_ticket(self, record: ClaimRecord) -> Ticket | None:
        first = next((each for each in self._claims if each.device is self._device), None)
        return None if first is None or first.is_lost else self._ticket(first, record)

    def _note_other_claims(self, record: ClaimRecord) -> None:
        """Tell the disconnect hook whether the device has moved.

        Call before a connection can close.
        """
        if self._device is not None:
            ticket = self._first_ticket(record)
            since = ticket.revision if ticket else 0
            self._device._set_wanted_elsewhere(self._has_other_claim(record, since))

    def _tell_gate(self, record: ClaimRecord) -> None:
        if (device := self._device) is None:
            return
        ticket = self._first_ticket(record)
        self._context.gate.note(
            device,
            is_claimed=any(c.device is device and c.stage < ClaimStage.HELD for c in self._claims),
            is_unconfirmed=ticket is not None and ticket.lease != self._context.node.lease.id,
        )
