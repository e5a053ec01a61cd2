"""kafka://HOST/TOPIC: one message for each reading, keyed by its device.

librdkafka retries by itself, and its idempotence keeps that free of repeats and in order. So in an
outage the producer and its messages are kept: send() reports the outage, and the next call goes on
waiting for the same messages. Only a message that has failed for good ends the producer.
"""

import logging
import re
import threading
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.errors import SettingError
from bucketwheel.server.readings.forwarding.target import (
    BrokerTarget,
    ForwardedReading,
    encoded,
    refuse_options,
    slices,
)
from bucketwheel.server.urls import ServiceUrl

REPORT_SECONDS = 3.0  # With no confirmation for this long, the target is shown as failing.

# No message may be delivered after an earlier one of its partition has failed or timed out.
GUARANTEES = {
    "enable.idempotence": True,
    "enable.gapless.guarantee": True,
    "message.timeout.ms": 0,
    "acks": "all",
    "delivery.report.only.error": False,
}
ALIASES_OF_GUARANTEES = ("delivery.timeout.ms", "request.required.acks", "transactional.id")
DEFAULTS = {
    "client.id": "bucketwheel",
    "partitioner": "murmur2_random",  # A key then has the partition that Java's clients give it.
    "sticky.partitioning.linger.ms": 0,
    "socket.keepalive.enable": True,
    "reconnect.backoff.max.ms": 1000,
}
# A broker gives these for a whole batch, so only one that was sent alone is known to be bad.
REFUSALS_OF_DATA = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
}
PURGED = {KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT}  # Because another has failed.

# librdkafka would write to stderr, past the scrubbing. Its errors reach us by callback anyway.
_silent = logging.Logger("librdkafka")
_silent.disabled = True


def check(url: ServiceUrl) -> None:
    if not re.fullmatch(r"/[\w.-]{1,249}", url.path, re.ASCII):
        raise SettingError(
            f"--forward {url} must end with a topic, as in kafka://HOST/readings. "
            "It can have letters, digits, dots, dashes and underscores."
        )
    fixed = [*GUARANTEES, *ALIASES_OF_GUARANTEES]
    refuse_options(url, fixed, "cannot be changed, since readings could be lost or reordered")
    try:
        Producer(_configuration(url) | {"bootstrap.servers": ""})
    except (KafkaException, TypeError, ValueError) as error:
        cause = error.args[0].str() if isinstance(error, KafkaException) else str(error)
        raise SettingError(f"--forward {url}: {url.scrub(cause).rstrip('.')}.") from None


def _configuration(url: ServiceUrl) -> dict[str, Any]:
    login = {}
    if (password := url.password()) is not None or url.user is not None:
        login = {
            "security.protocol": "sasl_ssl",
            "sasl.username": url.user or "",
            "sasl.password": password or "",
        }
        if not url.options.keys() & {"sasl.mechanism", "sasl.mechanisms"}:
            login["sasl.mechanism"] = "PLAIN"
    chosen = {"bootstrap.servers": url.address} | login | url.options
    return {**DEFAULTS, **chosen, **GUARANTEES, "logger": _silent}


class KafkaTarget(BrokerTarget):
    batch = 10_000

    def __init__(self, url: ServiceUrl, abandoned: threading.Event) -> None:
        super().__init__()
        self._url = url
        self._topic = url.path.removeprefix("/")
        self._abandoned = abandoned
        self._producer: Producer | None = None
        self._in_flight: set[int] = set()
        self._failures: list[KafkaError] = []  # Those for good.
        self._trouble: str | None = None  # The last that librdkafka deals with itself.

    def keep_alive(self) -> None:
        try:
            if self._producer is not None:
                self._producer.poll(0)  # Or its reports of trouble would pile up.
        except KafkaException:
            self.close()

    def close(self) -> None:
        if (producer := self._producer) is not None:
            self._producer = None
            producer.purge(blocking=False)
            _serve_reports(producer, 0, [])
        self._in_flight.clear()
        self._failures.clear()

    def _publish(self, readings: list[ForwardedReading]) -> None:
        if self._producer is None:
            self._producer = Producer(_configuration(self._url) | {"error_cb": self._on_trouble})
        refusal = self._produce(self._producer, readings)
        self._wait(self._producer)
        if failures := self._failures.copy():
            self.close()
            refusal = next((each for each in failures if each.code() in REFUSALS_OF_DATA), None)
            if refusal is None:
                raise ConnectionError(min(failures, key=lambda each: each.code() in PURGED).str())
        if refusal is not None:
            raise BadRecord(refusal.str())

    def _produce(self, producer: Producer, readings: list[ForwardedReading]) -> KafkaError | None:
        """Up to the first that librdkafka refuses for its data. Returns why, if so."""
        for reading in readings:
            if reading.id in self._in_flight:
                continue
            report = partial(self._on_report, reading.id)
            try:
                producer.produce(self._topic, encoded(reading), reading.device, callback=report)
            except BufferError:
                self._wait(producer)
                raise
            except KafkaException as error:
                cause: KafkaError = error.args[0]
                if cause.code() in REFUSALS_OF_DATA:
                    return cause
                self._failures.append(cause)
                break
            self._in_flight.add(reading.id)
        return None

    def _wait(self, producer: Producer) -> None:
        """Until each message has its delivery report."""
        try:
            for timeout in slices(REPORT_SECONDS, self._abandoned, "no broker confirmed"):
                _serve_reports(producer, timeout, self._failures)
                if not self._in_flight:
                    self._trouble = None
                    return
        except TimeoutError as error:
            if not self._failures:
                raise TimeoutError(": ".join(filter(None, [str(error), self._trouble]))) from None

    def _on_report(self, id: int, error: KafkaError | None, _: object) -> None:
        self._in_flight.discard(id)
        if error is None:
            self._confirmed.add(id)
        else:
            self._failures.append(error)

    def _on_trouble(self, error: KafkaError) -> None:
        # "All brokers are down" follows the error that names the cause.
        if error.code() != KafkaError._ALL_BROKERS_DOWN or self._trouble is None:
            self._trouble = error.str()


def _serve_reports(producer: Producer, timeout: float, failures: list[KafkaError]) -> None:
    try:
        producer.flush(timeout)
    except KafkaException as error:  # A fatal one.
        failures.append(error.args[0])
