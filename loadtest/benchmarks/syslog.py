"""Syslog over TCP into PostgreSQL: `--store` against rsyslog's ompgsql, and rsyslog to a file.

A round sends a fixed number of RFC 5424 messages, and ends when the last can be read back. Each
round has a new server and an empty table.

rsyslog is set up for speed: imptcp, 4,096 messages in a transaction, and a connection for each
core. Its table has the indexes of `readings`, but plain columns in place of jsonb, and no second
copy of the message. Its file is not synced.
"""

import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import psutil

from bucketwheel.loadtest.benchmarks import rsyslog
from bucketwheel.loadtest.benchmarks.postgres import PASSWORD, USER, Postgres
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace, goes_quiet
from bucketwheel.loadtest.launch import (
    BUCKETWHEEL,
    Launched,
    LaunchError,
    clean_environment,
    launch,
)

MESSAGES = 200_000
SENDERS = {"1 sender": 1, "100 senders": 100}
ROUND_SECONDS = 120.0
ACCEPT_SECONDS = 1.0
POLL_SECONDS = 0.01
MESSAGE = (
    b"<30>1 2026-03-01T12:00:%02d.%06dZ gate-%d sshd %d - - "
    b"Accepted publickey for deploy from 10.0.%d.7 port %d ssh2\n"
)

RSYSLOG_INPUT = """
module(load="imptcp")
input(type="imptcp" address="127.0.0.1" port=`echo $PORT` ruleset="store")
ruleset(name="store" queue.type="FixedArray" queue.size="250000" queue.dequeueBatchSize="4096"
        queue.workerThreads="{workers}" queue.workerThreadMinimumMessages="4096"
        queue.timeoutEnqueue="60000") {{
    {action}
}}
"""
RSYSLOG_INSERT = (
    'module(load="ompgsql")\n'
    'template(name="row" type="string" option.stdsql="on" string="INSERT INTO logs VALUES '
    "(DEFAULT, '%timegenerated:::date-rfc3339%', '%timereported:::date-rfc3339%', "
    "'%fromhost-ip%', %syslogfacility%, %syslogseverity%, '%hostname%', '%app-name%', "
    "'%procid%', '%msg%')\")"
)
RSYSLOG_TABLE = """
CREATE TABLE logs (
    seq bigserial PRIMARY KEY, received_at timestamptz NOT NULL, time timestamptz,
    device text COLLATE "C" NOT NULL, facility smallint, severity smallint,
    host text, app text, process text, message text
);
CREATE INDEX ON logs (device, seq);
CREATE INDEX ON logs (received_at)
"""

# A running server, and a function that says whether so many messages can be read back.
Receiver = tuple[Launched, Callable[[int], bool]]


def measure_syslog(pace: Pace) -> dict[str, Column]:
    if rsyslog.rsyslogd("imptcp", "ompgsql") is None:
        raise LaunchError(f"{rsyslog.MISSING}. On Debian, run {rsyslog.INSTALL}")
    with Postgres() as postgres:
        receivers: dict[str, Callable[[], AbstractContextManager[Receiver]]] = {
            "Bucketwheel, PostgreSQL": partial(_bucketwheel, postgres),
            "rsyslog, PostgreSQL": partial(_rsyslog_to_postgres, postgres),
            "rsyslog, a plain file": _rsyslog_to_file,
        }
        columns = {title: {label: Cell() for label in receivers} for title in SENDERS}
        for _ in pace.each_round():
            for title, senders in SENDERS.items():
                each = int(MESSAGES * pace.scale) // senders
                streams = [_stream(sender, each) for sender in range(senders)]
                for label, start in receivers.items():
                    postgres.sql("DROP TABLE IF EXISTS readings, readings_format, logs")
                    postgres.sql("CHECKPOINT")
                    with start() as receiver:
                        columns[title][label].rounds.append(_round(*receiver, streams))
    return columns


def _stream(sender: int, count: int) -> bytes:
    return b"".join(
        MESSAGE % (number // 4000 % 60, number, sender, 1000 + number % 9000, sender, number)
        for number in range(count)
    )


def _round(server: Launched, has_stored: Callable[[int], bool], streams: list[bytes]) -> Round:
    total = sum(stream.count(b"\n") for stream in streams)
    goes_quiet(server)
    with ExitStack() as sockets:
        threads = []
        for number, stream in enumerate(streams, start=1):
            sender = sockets.enter_context(_accepted_connection(server, f"127.0.0.{number}"))
            threads.append(threading.Thread(target=sender.sendall, args=[stream], daemon=True))
        deadline = time.monotonic() + ROUND_SECONDS
        with server.measuring():
            for thread in threads:
                thread.start()
            while not has_stored(total):
                if time.monotonic() > deadline or server.process.poll() is not None:
                    raise LaunchError(f"Not all messages were stored:\n{server.output()}")
                time.sleep(POLL_SECONDS)
    return Round(total / server.usage.seconds, cpu_per_reply=server.usage.cpu_seconds / total)


def _accepted_connection(server: Launched, address: str) -> socket.socket:
    """From an address of its own, which makes it a device of its own.

    A burst of connections overflows rsyslog's accept queue, and TCP's retries then take seconds.
    """
    descriptors = psutil.Process(server.process.pid).num_fds
    before, deadline = descriptors(), time.monotonic() + ACCEPT_SECONDS
    sender = socket.create_connection(("127.0.0.1", server.port), ROUND_SECONDS, (address, 0))
    while descriptors() <= before and time.monotonic() < deadline:
        time.sleep(0.001)
    return sender


@contextmanager
def _bucketwheel(postgres: Postgres) -> Iterator[Receiver]:
    flags = ["--listen=syslog={port}", "--data-dir={scratch}", f"--store={postgres.url}"]
    with (
        launch([*BUCKETWHEEL, "serve", *flags], env=clean_environment(), ready="listening") as ours,
        _watching(postgres, "readings") as has_stored,
    ):
        yield ours, has_stored


@contextmanager
def _rsyslog_to_postgres(postgres: Postgres) -> Iterator[Receiver]:
    postgres.sql(RSYSLOG_TABLE)
    action = (
        f'action(type="ompgsql" server="127.0.0.1" port="{postgres.port}" db="postgres" '
        f'user="{USER}" pass="{PASSWORD}" template="row")'
    )
    with (
        _rsyslog(action, os.cpu_count() or 1, RSYSLOG_INSERT) as server,
        _watching(postgres, "logs") as has_stored,
    ):
        yield server, has_stored


@contextmanager
def _rsyslog_to_file() -> Iterator[Receiver]:
    with tempfile.NamedTemporaryFile() as file:
        lines = 0

        def has_stored(count: int) -> bool:
            nonlocal lines
            lines += file.read().count(b"\n")
            return lines == count

        action = f'action(type="omfile" file="{file.name}" ioBufferSize="256k")'
        with _rsyslog(action, workers=1) as server:
            yield server, has_stored


@contextmanager
def _rsyslog(action: str, workers: int, preamble: str = "") -> Iterator[Launched]:
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(preamble + RSYSLOG_INPUT.format(action=action, workers=workers))
        config.flush()
        command = ["env", "PORT={port}", *(rsyslog.rsyslogd() or ()), f"-f{config.name}"]
        with launch(command) as server:
            yield server


@contextmanager
def _watching(postgres: Postgres, table: str) -> Iterator[Callable[[int], bool]]:
    import psycopg

    with psycopg.connect(postgres.url, autocommit=True) as database:

        def has_stored(count: int) -> bool:
            """Counting is slow, so it waits until the sequence has got that far."""
            questions = f"SELECT last_value FROM {table}_seq_seq", f"SELECT count(*) FROM {table}"
            return all(database.execute(each).fetchall() == [(count,)] for each in questions)

        yield has_stored
