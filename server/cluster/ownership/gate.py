"""Where the cluster's decisions meet the workers: whether a device's next frame may run.

A device that is simply ours has no guard, and its turns never come here. For any other, and for all
once the lease is in doubt, a turn asks before each call. Its frame then runs, or fails as
Superseded, or waits with its mailbox parked, holding no thread.

Workers call check_frame(), and the node's loop calls the rest. Nothing blocks.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bucketwheel.fastcore.clock import now
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.errors import Superseded
from bucketwheel.server.loop_calls import LoopCalls
from bucketwheel.server.ownership import EngineParts

LOST = "another node claimed the device while this one was out of touch"


@dataclass(slots=True)
class _GateState:
    is_open: bool = False  # From the grant of a claim until the turn that releases it.
    # Another node claimed the device while our lease had lapsed. Fail its frames.
    is_lost: bool = False
    is_unconfirmed: bool = False  # The claim was made under an earlier lease, and may be lost.
    is_claimed: bool = False  # A claim is pending.
    is_parked: bool = False
    # Frames that belong to a claim that was lost, whatever claim comes after it.
    stale_before: float = 0
    stale_connections: tuple[Connection, ...] = ()


class FrameGate:
    def __init__(
        self, parts: EngineParts, loop_calls: LoopCalls, on_wanted: Callable[[Device, float], None]
    ) -> None:
        """on_wanted is given a device whose frame waits, and when that came. It must not block."""
        self.counts = parts.counts
        self.announcer = parts.registry.announcer
        self._hub = parts.hub
        self._runner = parts.runner
        self._registry = parts.registry
        self._on_wanted = on_wanted
        self._loop_calls = loop_calls
        self._lock = threading.Lock()  # Guards the rest.
        self._gates: dict[Device, _GateState] = {}
        self._halts_at = float("inf")
        self._halted: list[Mailbox] = []

    def halt_at(self, time: float) -> None:
        """Read nothing and start nothing from then on, unless this is called again."""
        with self._lock:
            self._hub.halt_at(time)
            # The clock is read after the change, so whoever saw the halt is woken.
            has_resumed = self._halts_at <= now() < time
            self._halts_at = time
            if has_resumed:
                while self._halted:
                    self._halted.pop(0).unpark()
        if has_resumed:
            self._loop_calls.call(self._read_again)

    def open(self, device: Device, epoch: int) -> None:
        with self._lock:
            device.epoch = epoch
            self._change(device, is_open=True, is_lost=False, is_claimed=False)

    def note(self, device: Device, *, is_claimed: bool, is_unconfirmed: bool) -> None:
        with self._lock:
            gate = self._gate(device)
            if gate.is_claimed != is_claimed or gate.is_unconfirmed != is_unconfirmed:
                self._change(device, is_claimed=is_claimed, is_unconfirmed=is_unconfirmed)

    def refuse(self, device: Device, connection: Connection | None) -> None:
        """Fail what that connection carries; or with None, all that has been read by now."""
        with self._lock:
            if connection is None:
                self._change(device, stale_before=now())
            else:
                stale = *self._gate(device).stale_connections, connection
                self._change(device, stale_connections=stale)
                # Reading on would only fail more frames, which it could send to the new holder.
                connection._outbound.cut_short(CloseReason.SUPERSEDED)

    def lose(self, device: Device) -> None:
        with self._lock:
            self._change(device, is_lost=True)

    def shut(self, device: Device, then: Callable[[], None]) -> None:
        """Close the gate after the frames now waiting, once their records are written.

        then() runs on any thread, and must not block.
        """
        with self._lock:
            device._mailbox.guard(True)  # So that a turn that begins now has to wait for the lock.
            if is_idle := device._mailbox.idle:
                self._change(device, is_open=False)
        if is_idle:
            then()
            return
        # Avoid a deadlock: this device's replies may be queued behind those of a device that the
        # other node holds, so they must not delay the handover.
        device._mailbox.hurry(True)
        for connection in device._connections.copy():  # With no GIL, only copy() is atomic.
            connection._outbound.look_again()
        try:
            self._registry.post_call(
                device, partial(self._shut_as_turn, device, then), after_writes=True
            )
        except ConnectionError:  # It has been forgotten meanwhile.
            then()

    def is_running(self, device: Device) -> bool:
        """Whether a handler of an unordered app has gone on past the turn that shut the gate."""
        return any(x.may_overlap and x.device is device for x in self._runner.running_turns())

    def note_authenticated(self, device: Device) -> None:
        self._registry.note_authenticated_elsewhere(device)

    def forget(self, device: Device) -> None:
        with self._lock:
            self._gates.pop(device, None)

    def _shut_as_turn(self, device: Device, then: Callable[[], None]) -> None:
        device._mailbox.hurry(False)
        with self._lock:
            self._change(device, is_open=False)
        then()

    def _read_again(self) -> None:
        for connection in self._registry.connections():
            connection._outbound.look_again()

    def check_frame(
        self, mailbox: Mailbox, connection: Connection, arrived_at: float, is_call: bool
    ) -> bool | Exception:
        with self._lock:
            if now() >= self._halts_at:
                self._halted.append(mailbox)
                return False
            device: Device | None = mailbox.device
            if device is None or (device._is_held and device not in self._gates):
                return True  # A login, or a connection that is its own device.
            gate = self._gate(device)
            if not gate.is_unconfirmed:
                needs_claim = gate.is_claimed or self.announcer.is_arriving(device)
                if is_call and (gate.is_open or not needs_claim):
                    return True  # A call checks for itself whether the device is held.
                if not is_call and _is_stale(gate, connection, arrived_at):
                    return Superseded(LOST)
                if gate.is_open:
                    gate.stale_connections = tuple(filter(_has_more, gate.stale_connections))
                    mailbox.guard(bool(gate.stale_connections))
                    return True
                if not gate.is_claimed:
                    self._on_wanted(device, arrived_at)
            gate.is_parked = True
            return False

    # With the lock held

    def _gate(self, device: Device) -> _GateState:
        if (gate := self._gates.get(device)) is None:
            gate = self._gates[device] = _GateState()
        return gate

    def _change(self, device: Device, **changes: object) -> None:
        gate = self._gate(device)
        for name, value in changes.items():
            setattr(gate, name, value)
        device._set_held(gate.is_open and not (gate.is_lost or gate.is_unconfirmed))
        device._mailbox.guard(True)
        if gate.is_parked:
            gate.is_parked = False
            device._mailbox.unpark()


def _is_stale(gate: _GateState, connection: Connection, arrived_at: float) -> bool:
    return (
        (gate.is_open and gate.is_lost)
        or arrived_at < gate.stale_before
        or connection in gate.stale_connections
    )


def _has_more(connection: Connection) -> bool:
    return connection._outbound.can_receive or bool(connection._outbound.pending)
