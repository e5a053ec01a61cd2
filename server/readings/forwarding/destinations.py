"""Turn a value of --forward into its kind of target. Only the library that it needs is imported."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.errors import SettingError
from bucketwheel.server.extras import require, require_psycopg
from bucketwheel.server.readings.forwarding import to_function
from bucketwheel.server.readings.forwarding.positions import SavedTarget
from bucketwheel.server.readings.forwarding.target import ForwardTarget
from bucketwheel.server.readings.sqlite_store import SqliteReader
from bucketwheel.server.urls import ServiceUrl

# Takes the target as it is saved, the store, and the event that abandons a call.
Opener = Callable[[SavedTarget, SqliteReader, threading.Event], ForwardTarget]


@dataclass(frozen=True)
class Destination:
    """A target as it was named and checked. It can be opened again after each rewind."""

    name: str
    url: ServiceUrl | None
    open: Opener


def destination(given: ServiceUrl | str, app_loop: AppLoop) -> Destination:
    """Raises StartupError for what can be found wrong without connecting."""
    if isinstance(given, str):
        function = to_function.load(given)
        return Destination(given, None, lambda *_: to_function.FunctionTarget(function, app_loop))
    given.password()
    return Destination(str(given), given, _opener(given))


def _opener(url: ServiceUrl) -> Opener:
    needed_by = f"--forward {url.scheme}://"
    if url.scheme in ("postgresql", "postgres"):
        require_psycopg(needed_by)
        from bucketwheel.server.readings.forwarding import to_postgres

        to_postgres.check(url)
        return lambda saved, reader, _: to_postgres.PostgresTarget(url, saved, reader)

    if not url.host:
        raise SettingError(f"--forward {url} names no host.")
    if url.scheme in ("mqtt", "mqtts"):
        require("paho", needed_by, package="paho-mqtt")
        from bucketwheel.server.readings.forwarding import to_mqtt

        to_mqtt.check(url)
        return lambda _, __, abandoned: to_mqtt.MqttTarget(url, abandoned)

    if url.scheme == "kafka":
        require("confluent_kafka", needed_by, package="confluent-kafka")
        from bucketwheel.server.readings.forwarding import to_kafka

        to_kafka.check(url)
        return lambda _, __, abandoned: to_kafka.KafkaTarget(url, abandoned)

    from bucketwheel.server.readings.forwarding import to_http

    to_http.check(url)
    return lambda _, __, abandoned: to_http.HttpTarget(url, abandoned)
