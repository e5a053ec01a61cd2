"""Runs the hooks of an app, other than the message hook, and acts on what they return.

Whatever a hook raises stops here: it is counted and logged, and goes to the error hook if a frame
caused it.

A hook may be `async def`, so the code around each is a generator. It yields what it waits for, its
turn ends, and a later turn resumes it: see fastcore/tasks.pyx.
"""

import time
from collections.abc import Callable
from functools import partial

from bucketwheel.fastcore import FramingError
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.turn import Request, current_turn
from bucketwheel.server.devices.connection import CloseReason, Connection, StandInConnection
from bucketwheel.server.devices.device import Device, checked_id
from bucketwheel.server.devices.handlers import Accept, Handlers, Reject
from bucketwheel.server.devices.login import Login, RepeatedLogins
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.devices.steps import Steps, call_hook
from bucketwheel.server.errors import Refused, Superseded, summary
from bucketwheel.server.logs import excerpt, log
from bucketwheel.server.sinks.failed import FailedFrame, FailedFrames
from bucketwheel.server.sinks.sink import SinkTimeout
from bucketwheel.server.statistics import Counts

ROOM_CHECK_SECONDS = 0.25  # For a device that is paused until its failed frame can be kept.
DEVICE_IS_BUSY = "its earlier connections still wait for its handler"


class HookRunner:
    def __init__(
        self,
        registry: Registry,
        counts: Counts,
        admit: Callable[[Login], None],
        failed: FailedFrames | None,
    ) -> None:
        """admit is given each login that the hook accepts."""
        self._registry = registry
        self._admit = admit
        self._failed = failed
        self._counts = counts
        self._repeated_logins = RepeatedLogins()
        self.logins_finished = 0  # Unlocked, since the health check asks only whether it changes.

    def connect(self, connection: Connection) -> None:
        """Have the hook run as the connection's first turn. No frame is cut until it returns."""
        outbound = connection._outbound
        outbound.end_handshake()
        app: Handlers = connection._app
        has_login = app.hooks.login is not None and connection.transport != "udp"
        # identify_datagram stands in for the login hook, and is trusted as much.
        is_checked = has_login or (app.hooks.login and app.hooks.identify_datagram)
        if connection.certificate is not None or (is_checked and app.authenticates):
            connection._note_authenticated()
        if not has_login:
            self._registry.note_login_settled(connection)
        if (hook := app.hooks.connect) is None or connection.transport == "udp":
            self._end_greeting(connection)
            return

        def greet() -> Steps:
            outcome = yield from call_hook(hook, connection)
            self.logins_finished += not has_login  # Then the greeting is all there is to a login.
            try:
                if (greeting := outcome.result()) is not None:
                    outbound.send(greeting)
            except BaseException as error:
                if outbound.can_send or not isinstance(error, ConnectionError):
                    self._counts.add("errors")
                    log.exception("%s: the connect hook failed", connection)
                outbound.stop_sending()
            self._end_greeting(connection)

        connection._inbound.login_mailbox.post_call(greet, outbound)

    def _end_greeting(self, connection: Connection) -> None:
        if (own_device := connection._inbound.login_mailbox.device) is not None:
            self._registry.announcer.announce(own_device, connection)
        connection._outbound.end_greeting()

    def login(self, request: Request) -> Steps:
        connection: Connection = request.connection
        app: Handlers = connection._app
        assert app.hooks.login is not None
        inbound = connection._inbound
        outcome = yield from call_hook(app.hooks.login, connection, request.data)
        self.logins_finished += 1
        failure = None
        try:
            decision = outcome.result()
            if not isinstance(decision, Accept | Reject | None):
                raise TypeError(f"login must return Accept, Reject or None, not {decision!r:.80}")
            if isinstance(decision, Accept) and app.login_framing:
                inbound.prepare(app.framing)
            reply = decision and decision.reply
            reply = None if reply is None else connection._outbound.wire_form(reply)
        except BaseException as error:
            failure = error
        else:
            if not isinstance(decision, Accept):
                request.answer(reply)
                if decision is not None:
                    claimed = None if decision.id is None else str(decision.id)
                    self._registry.note_refusal(connection, claimed, str(decision.reason))
                    connection._outbound.refuse(CloseReason.REJECTED)
            elif refusal := self._registry.refusal(str(decision.id), connection):
                log.warning("%s: refused a login: %s", connection, refusal)
                self._registry.note_refusal(connection, str(decision.id), refusal)
                request.answer(None)
                connection._outbound.refuse(CloseReason.REJECTED)
            elif self._registry.socket_limit.admit(str(decision.id), connection):
                self._repeated_logins.wait_for_earlier(inbound)
                self._admit(Login(request.keep(), decision, reply, self._registry, self.failure))
            else:
                log.warning(
                    "%s: refused a login as %r, whose earlier connections still wait for its "
                    "handler",
                    connection,
                    decision.id,
                )
                self._registry.note_refusal(connection, str(decision.id), DEVICE_IS_BUSY)
                request.answer(None)
                connection._outbound.refuse(CloseReason.DEVICE_BUSY)
        if failure is not None:
            yield from self.failure(request, failure)
        self._repeated_logins.end(inbound)

    def identify(self, connection: Connection, frame: bytes) -> Mailbox | None:
        """Runs where the frame is read, which queues any exception for the error hook.

        None refuses the frame.
        """
        app: Handlers = connection._app
        hook = app.identifier(connection.transport)
        assert hook is not None
        is_for_all_frames = hook is app.hooks.identify_connection
        id = None
        try:
            id = hook(connection) if is_for_all_frames else hook(connection, frame)
            if id is None and (is_for_all_frames or connection.transport == "udp"):
                raise Refused("it names no device")
            mailbox = self._registry.identify(id := checked_id(id), connection)
        except Refused as refusal:
            self._counts.add("discarded_frames")
            self._counts.add("discarded_bytes", len(frame))
            shown = "a frame" if _is_secret(app, frame, connection.id is None) else excerpt(frame)
            log.warning("%s: discarded %s: %s", connection, shown, refusal)
            self._registry.note_refusal(connection, None if id is None else str(id), str(refusal))
            if is_for_all_frames and connection.transport != "udp":
                connection._outbound.refuse(CloseReason.REJECTED)
            return None
        if is_for_all_frames:
            connection.id = id
        return mailbox

    def failure(self, request: Request, error: BaseException) -> Steps:
        """A request that this leaves unanswered fails, and its connection sends nothing more."""
        connection: Connection = request.connection
        is_superseded = isinstance(error, Superseded)
        self._counts.add("superseded_frames" if is_superseded else "errors")
        app: Handlers = connection._app
        is_login = connection.id is None and not request.is_message
        is_secret = _is_secret(
            app, request.data, is_login or request.data == connection._handled_login
        )
        _log_failure(connection, "a login" if is_secret else excerpt(request.data), error)
        cause = type(error).__name__ if is_secret else summary(error)  # It may quote the frame.
        if (turn := current_turn()) and turn.device:
            self._registry.note_failure(turn.device, cause)
        elif is_login:
            self._registry.note_refusal(connection, None, cause)

        reply = None
        if app.hooks.error is not None and not request.had_failed:
            outcome = yield from call_hook(app.hooks.error, connection, request.data, error)
            try:
                if (returned := outcome.result()) is not None and not is_superseded:
                    reply = connection._outbound.wire_form(returned)
            except BaseException:
                log.exception("%s: the error hook failed", connection)

        is_bad = request.was_refused and not isinstance(error, SinkTimeout)
        if isinstance(connection, StandInConnection):
            connection.error = summary(error)  # It is kept already.
        elif request.is_message and (reply is None or is_bad) and not (is_superseded or is_secret):
            yield from self._keep(connection, request.data, error)
        if reply is not None:
            request.answer(reply)

    def _keep(self, connection: Connection, frame: bytes, error: BaseException) -> Steps:
        """If it cannot be kept, close a connection that will resend it, and pause any other."""
        if self._failed is None or (turn := current_turn()) is None:
            return
        id, outbound = turn.device.id, connection._outbound
        close = partial(outbound.drain, CloseReason.HANDLER_ERROR) if outbound.will_resend else None
        is_logged = False
        while obstacle := self._failed.obstacle(id, is_in_the_way=self._is_awaited(turn.device)):
            if not is_logged:
                action = "closed" if close else "paused"
                log.error(
                    "%s: %s, since its failed frame cannot be kept: %s",
                    connection,
                    action,
                    obstacle,
                )
            if close is not None:
                return close()
            is_logged = True
            yield ROOM_CHECK_SECONDS
        route = connection.peer, connection.local, connection.transport
        kept = FailedFrame(connection._app.name, id, *route, time.time(), summary(error), frame)
        self._failed.keep(kept, close)

    def _is_awaited(self, device: Device) -> bool:
        return device._mailbox.is_hurried or self._registry.is_replaying(device)


def _is_secret(app: Handlers, frame: bytes, is_login: bool) -> bool:
    """Under UDP, a frame that has named no device counts as a login."""
    secret = app.login_is_secret
    return bool(secret and (is_login or (callable(secret) and secret(frame))))


def _log_failure(connection: Connection, frame: str, error: BaseException) -> None:
    who = str(connection)
    if (turn := current_turn()) and turn.device and turn.device.id != connection.id:
        who = f"{turn.device.id!r} at {who}"
    if isinstance(error, FramingError):
        log.warning("%s: %s: %s", who, error, frame)
    elif isinstance(error, SinkTimeout):
        log.warning("%s: not written in time: %s: %s", who, frame, error)
    elif isinstance(error, Superseded):
        log.warning("%s: superseded, so not handled: %s: %s", who, frame, error)
    else:
        log.error("%s: failed on %s", who, frame, exc_info=error)
