"""The table `readings` in PostgreSQL, which --store and forwarding both write.

Importing this imports psycopg, so call extras.require_psycopg() first. Every function blocks.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.readings.rows import COLUMNS, copy_data
from bucketwheel.server.urls import ServiceUrl

Database = psycopg.Connection[tuple[Any, ...]]

SCHEMA_VERSION = 1
SCHEMA_LOCK = 0x6275636B_00000001  # Advisory locks. The first half spells "buck".
EXPIRY_LOCK = 0x6275636B  # Its second half is the table's oid.
# SQLSTATEs: a bad value, a broken constraint, a value that is too large, and one nested too deeply.
REFUSALS_OF_DATA = ("22", "23", "54000", "54001")
# These files of PostgreSQL's raise 54000 for any row at all: when it has run out of transaction
# ids or multixacts, or when a table has reached its largest size. The messages may be translated.
SOURCES_OF_OUTAGES = ("varsup.c", "multixact.c", "md.c")
DELETED_AT_ONCE = 5000

# A server that has vanished is noticed in about 20 s. The URL's own options outrank these.
CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
    "fallback_application_name": "bucketwheel",
}

# seq orders the table. A forwarded row brings its source and id; any other has its seq as its id.
SCHEMA = f"""
CREATE TABLE readings (
    seq bigserial PRIMARY KEY,
    id bigint NOT NULL DEFAULT currval('readings_seq_seq'),
    received_at timestamptz NOT NULL,
    time timestamptz,
    latitude float8,
    longitude float8,
    source text,
    device text COLLATE "C" NOT NULL,
    protocol text,
    kind text,
    data jsonb,
    payload bytea NOT NULL
);
CREATE INDEX readings_by_device ON readings (device, seq);
CREATE INDEX readings_by_time ON readings (received_at);
CREATE TABLE readings_format (version integer NOT NULL);
INSERT INTO readings_format VALUES ({SCHEMA_VERSION});
"""


class PostgresError(StartupError):
    """psycopg's error on one line, with no password. The connection may be of no more use."""


@contextmanager
def explained(url: ServiceUrl) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise PostgresError(f"Cannot use {url}: {url.scrub(_cause(error))}") from None


def _cause(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error)).split())


def connect(url: ServiceUrl) -> Database:
    """Not in autocommit, and with no transaction open. Raises StartupError."""
    with explained(url), ExitStack() as on_failure:
        login = {"user": url.user, "password": url.password(), "client_encoding": "UTF8"}
        options: dict[str, Any] = CONNECTION_DEFAULTS | conninfo_to_dict(url.without_login)
        options |= {name: value for name, value in login.items() if value is not None}
        # No prepared statements: a pooler may not keep them, and a plan depends on its values.
        database = psycopg.connect(prepare_threshold=None, **options)
        on_failure.callback(database.close)
        # With this off, a crash would lose commits that had been acknowledged.
        database.execute(
            "SELECT set_config('synchronous_commit', 'on', false) "
            "WHERE current_setting('synchronous_commit') = 'off'"
        )
        database.commit()
        on_failure.pop_all()
        return database


def create_table(database: Database, url: ServiceUrl) -> None:
    """Make it unless it is there, and commit. Raises StartupError."""
    with explained(url):
        database.execute("SELECT pg_advisory_xact_lock(%s)", [SCHEMA_LOCK])
        if not has_table(database, url):
            database.execute(SCHEMA)
        database.commit()


def has_table(database: Database, url: ServiceUrl) -> bool:
    """Raises StartupError for one that is another program's, or of a later format."""
    # A query, since to_regclass() may answer from a cache that is older than our lock.
    tables = database.execute(
        "SELECT relname FROM pg_class "
        "WHERE relname IN ('readings', 'readings_format') AND pg_table_is_visible(oid)"
    ).fetchall()
    if len(tables) == 1:
        raise StartupError(
            f"{url} has only one of the tables readings and readings_format, so it is not "
            "Bucketwheel's. Rename or drop it, or choose another database."
        )
    for (version,) in database.execute("SELECT version FROM readings_format") if tables else ():
        if version > SCHEMA_VERSION:
            raise StartupError(
                f"The readings in {url} have format {version}, and this Bucketwheel knows formats "
                f"up to {SCHEMA_VERSION}. Upgrade Bucketwheel, or choose another database."
            )
    return bool(tables)


@contextmanager
def refusals_as_bad_records() -> Iterator[None]:
    """Put it around a commit too, which is where a deferred constraint is checked."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise BadRecord(str(error)) from None
    except psycopg.Error as error:
        if _blames_the_data(error):
            raise BadRecord(_cause(error)) from None
        raise


def _blames_the_data(error: psycopg.Error) -> bool:
    if error.sqlstate is None:  # psycopg itself raises DataError for a NUL in text.
        return isinstance(error, psycopg.DataError)
    is_outage = error.diag.source_file in SOURCES_OF_OUTAGES
    return error.sqlstate.startswith(REFUSALS_OF_DATA) and not is_outage


def copy_readings(
    database: Database, readings: Sequence[Reading], source: str | None = None
) -> None:
    """Add them, in the open transaction if there is one. With a source, they keep their ids.

    Raises BadRecord or psycopg.Error. After either, roll back or close.
    """
    names = COLUMNS if source is None else (*COLUMNS, "source", "id")
    statement = f"COPY readings ({', '.join(names)}) FROM STDIN (FORMAT BINARY)"
    with refusals_as_bad_records():
        data = copy_data(readings, source)
        with database.cursor() as cursor, cursor.copy(statement) as copy:
            copy.write(data)


class PostgresStore:
    """What --store writes to. It connects again after any failure. For one thread at a time."""

    def __init__(self, url: ServiceUrl) -> None:
        self.url = url
        self._database: Database | None = None
        self._in_use = threading.RLock()

    def open(self) -> Database:
        """Raises StartupError."""
        if self._database is None:
            with ExitStack() as on_failure:
                on_failure.callback((database := connect(self.url)).close)
                create_table(database, self.url)
                database.autocommit = True  # A lone COPY then needs no BEGIN and COMMIT.
                on_failure.pop_all()
            self._database = database
        return self._database

    def close(self) -> None:
        """It does nothing under another thread's call that hangs, as after an abandoned drain."""
        if self._in_use.acquire(blocking=False):
            database, self._database = self._database, None
            self._in_use.release()
            if database is not None:
                database.close()

    def write(self, readings: list[Reading]) -> None:
        """Return once they are committed. After a lost link they may be, although it raises."""
        with self._connection() as database:
            copy_readings(database, readings)

    def delete_before(self, cutoff: float) -> Iterator[None]:
        """Yields after each small transaction. It gives way to a server that is doing the same."""
        while True:
            with self.transaction() as database:
                lock = "SELECT pg_try_advisory_xact_lock(%s, 'readings'::regclass::oid::integer)"
                if database.execute(lock, [EXPIRY_LOCK]).fetchall() != [(True,)]:
                    return
                deleted = database.execute(
                    "DELETE FROM readings WHERE seq = ANY(ARRAY(SELECT seq FROM readings "
                    "WHERE received_at < to_timestamp(%s) ORDER BY received_at LIMIT %s))",
                    [cutoff, DELETED_AT_ONCE],
                ).rowcount
            if not deleted:
                return
            yield

    @contextmanager
    def transaction(self) -> Iterator[Database]:
        with self._connection() as database, database.transaction():
            yield database

    @contextmanager
    def _connection(self) -> Iterator[Database]:
        with self._in_use, explained(self.url):
            database = self.open()
            try:
                with refusals_as_bad_records():
                    yield database
            except BaseException as error:
                if not isinstance(error, BadRecord):  # Many tries follow that, to find the record.
                    self.close()
                raise
