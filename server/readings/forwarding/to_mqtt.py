"""mqtt[s]://HOST/TOPIC: one message for each reading, by MQTT 5 with QoS 1.

The forwarding thread drives paho's socket itself. paho's own loops use select(), which fails for
a descriptor above 1,023, and a server with a thousand devices has no lower one free.
"""

import re
import select
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.errors import SettingError
from bucketwheel.server.readings.forwarding.target import (
    ANSWER_SECONDS,
    CONNECT_SECONDS,
    TLS_OPTIONS,
    BrokerTarget,
    ForwardedReading,
    check_tls_options,
    encoded,
    refuse_options,
    slices,
    tls_context,
)
from bucketwheel.server.urls import ServiceUrl

PORTS = {"mqtt": 1883, "mqtts": 8883}
OPTIONS = ("client_id", *TLS_OPTIONS)
DEVICE = "{device}"
KEEPALIVE_SECONDS = 60
MOST_IN_FLIGHT = 200  # Unless the broker allows fewer. paho's own queue has no bound.
LONGEST_TOPIC = 65_535
LARGEST_PACKET = 2**28 - 1
PACKET_OVERHEAD_BYTES = 10  # At most: the type, two lengths, the packet's id, and no properties.
TOPIC_NAME_INVALID, PACKET_TOO_LARGE, PAYLOAD_FORMAT_INVALID = 0x90, 0x95, 0x99
# "Not authorized" is left out, since it is far more often a wrong access list than a wrong reading.
REFUSALS_OF_DATA = {TOPIC_NAME_INVALID, PACKET_TOO_LARGE, PAYLOAD_FORMAT_INVALID}


def check(url: ServiceUrl) -> None:
    topic = _template(url)
    if not topic or re.search(r"[+#{}\0-\x1f\x7f-\x9f]", topic.replace(DEVICE, "")):
        raise SettingError(
            f"--forward {url} must end with a topic, as in mqtt://HOST/readings/{DEVICE}. "
            "It can have no wildcard, and no other name in braces."
        )
    unknown = [name for name in url.options if name not in OPTIONS]
    refuse_options(url, unknown, f"is not one of {', '.join(OPTIONS)}")
    check_tls_options(url, "mqtts")


def topic_level(device: str) -> str:
    """Percent-encoded, so that an id can add no level, wildcard, leading $ or control character."""
    return quote(device, safe=":@")


def _template(url: ServiceUrl) -> str:
    return unquote(url.path.removeprefix("/"))


class MqttTarget(BrokerTarget):
    def __init__(self, url: ServiceUrl, abandoned: threading.Event) -> None:
        super().__init__()
        self._url = url
        self._template = _template(url)
        self._abandoned = abandoned
        self._session: _MqttSession | None = None
        self._singly_up_to = 0

    def keep_alive(self) -> None:
        try:
            if self._session is not None:
                self._session.exchange(0)
        except Exception:  # The next reading connects again, and reports it if that fails.
            self.close()

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def _publish(self, readings: list[ForwardedReading]) -> None:
        self.keep_alive()  # Notices a connection that the broker has closed.
        try:
            if self._session is None:
                self._session = _MqttSession(self._url, self._abandoned)
                self._session.connect()
            self._publish_on(self._session, readings)
        except BaseException:
            self.close()  # Or paho would send its unconfirmed messages again, beside ours.
            raise

    def _publish_on(self, session: "_MqttSession", readings: list[ForwardedReading]) -> None:
        in_flight: OrderedDict[int, int] = OrderedDict()  # Readings' ids, by their packets'.

        def confirm_down_to(count: int) -> None:
            while len(in_flight) > count:
                packet, id = next(iter(in_flight.items()))
                session.confirm(packet)
                self._confirmed.add(id)
                del in_flight[packet]

        try:
            for reading in readings:
                topic = self._template.replace(DEVICE, topic_level(reading.device))
                payload = encoded(reading)
                if obstacle := session.obstacle(topic, payload):
                    confirm_down_to(0)
                    raise BadRecord(obstacle)
                in_flight[session.publish(topic, payload)] = reading.id
                confirm_down_to(0 if reading.id <= self._singly_up_to else session.window - 1)
            confirm_down_to(0)
        except ConnectionError:
            # Mosquitto closes the connection after a refusal. A message that follows can then
            # fail before the refusal has been read, so these are next sent one at a time.
            self._singly_up_to = max([self._singly_up_to, *in_flight.values()])
            raise


class _MqttClient(paho.Client):
    """Mosquitto's message_size_limit answers "packet too large" in a PUBACK.

    MQTT allows that reason only elsewhere, so paho would drop the connection without a cause, and
    the one reading would hold up all the others for ever.
    """

    def _handle_pubackcomp(self, cmd: Any) -> Any:
        packet = self._in_packet["packet"]
        if packet[2:3] != bytes([PACKET_TOO_LARGE]):
            return super()._handle_pubackcomp(cmd)
        reason = ReasonCode(PacketTypes.DISCONNECT, identifier=PACKET_TOO_LARGE)
        no_properties = Properties(PacketTypes.PUBACK)  # type: ignore[no-untyped-call]
        return self._do_on_publish(int.from_bytes(packet[:2]), reason, no_properties)


class _MqttSession:
    """One connection. After any error it is of no more use."""

    def __init__(self, url: ServiceUrl, abandoned: threading.Event) -> None:
        self.window = MOST_IN_FLIGHT  # How many messages may be unconfirmed.
        self._largest_packet = LARGEST_PACKET
        self._url = url
        self._abandoned = abandoned
        self._is_connected = False
        self._failure: Exception | None = None
        self._answers: dict[int, ReasonCode] = {}  # By packet id.
        self._client = client = _MqttClient(
            CallbackAPIVersion.VERSION2, url.options.get("client_id", ""), protocol=paho.MQTTv5
        )
        client.on_connect = self._on_connect
        client.on_publish = self._on_publish
        client.on_disconnect = self._on_disconnect
        client.connect_timeout = CONNECT_SECONDS
        client.max_inflight_messages = 0  # Ours is the limit, since paho ignores the broker's.

    def connect(self) -> None:
        url, client = self._url, self._client
        if (password := url.password()) is not None or url.user is not None:
            client.username_pw_set(url.user or "", password)
        if url.scheme == "mqtts":
            client.tls_set_context(tls_context(url))
        assert url.host is not None
        client.connect(url.host, url.port or PORTS[url.scheme], KEEPALIVE_SECONDS)
        if isinstance(connection := client.socket(), socket.socket):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._wait(lambda: self._is_connected, CONNECT_SECONDS)

    def close(self) -> None:
        with suppress(Exception):
            self._client.disconnect()
        if (connection := self._client.socket()) is not None:
            connection.close()

    def obstacle(self, topic: str, payload: bytes) -> str | None:
        """Why the broker would close the connection on this message, if so."""
        if not 0 < (length := len(topic.encode())) <= LONGEST_TOPIC:
            return f"its topic has {length:,} bytes, and MQTT allows 1 to {LONGEST_TOPIC:,}"
        if (size := length + len(payload) + PACKET_OVERHEAD_BYTES) > self._largest_packet:
            return f"its message has {size:,} bytes, and the broker takes {self._largest_packet:,}"
        return None

    def publish(self, topic: str, payload: bytes) -> int:
        """Returns the packet's id. A failure shows in confirm()."""
        return self._client.publish(topic, payload, qos=1).mid

    def confirm(self, packet: int) -> None:
        """Return once the broker has taken it."""
        if packet not in self._answers:
            self._wait(lambda: packet in self._answers, ANSWER_SECONDS)
        if (reason := self._answers.pop(packet)).is_failure:
            raise _error("the broker refused a message", reason)

    def exchange(self, timeout: float) -> None:
        """Read and write what the socket allows, and ping the broker when that is due."""
        client = self._client
        connection: Any = client.socket()
        if connection is None or self._failure is not None:
            raise self._failure or ConnectionError("the connection to the broker was lost")
        if not (self._url.scheme == "mqtts" and connection.pending()):  # Decrypted already.
            poll = select.poll()
            poll.register(connection, select.POLLIN | select.POLLOUT * client.want_write())
            poll.poll(timeout * 1000)
        client.loop_read()
        if client.want_write():
            client.loop_write()
        client.loop_misc()
        if timeout == 0 and client.socket() is None:
            raise ConnectionError("the broker has closed the connection")

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        for timeout in slices(seconds, self._abandoned, "the broker did not answer"):
            self.exchange(timeout)
            if is_done():
                return

    def _on_connect(self, _: Any, __: Any, ___: Any, reason: ReasonCode, limits: Any) -> None:
        if reason.is_failure:
            self._failure = ConnectionError(f"the broker refused the connection: {reason}")
        elif getattr(limits, "MaximumQoS", 1) == 0:
            self._failure = ConnectionError("the broker allows only QoS 0, which confirms nothing")
        else:
            self._is_connected = True
            self._largest_packet = getattr(limits, "MaximumPacketSize", LARGEST_PACKET)
            allowed = getattr(limits, "ReceiveMaximum", MOST_IN_FLIGHT)
            self.window = min(allowed, MOST_IN_FLIGHT)

    def _on_publish(self, _: Any, __: Any, packet: int, reason: ReasonCode, ___: Any) -> None:
        self._answers[packet] = reason

    def _on_disconnect(self, _: Any, __: Any, flags: Any, reason: ReasonCode, ___: Any) -> None:
        if flags.is_disconnect_packet_from_server:
            self._failure = self._failure or _error("the broker closed the connection", reason)


def _error(event: str, reason: ReasonCode) -> Exception:
    kind = BadRecord if reason.value in REFUSALS_OF_DATA else ConnectionError
    return kind(f"{event}: {reason}")
