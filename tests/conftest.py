"""Fixtures for tests that run a server in their own process."""

import contextlib
import gc
import logging
import warnings

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def warn_of_garbage(record):
    """asyncio logs these as a future is collected, which may be in a later test's log."""
    message = record.getMessage()
    if is_garbage := "was never retrieved" in message or "was destroyed but" in message:
        warnings.warn(f"from this or an earlier test: {message}", stacklevel=1)
    return not is_garbage


logging.getLogger("asyncio").addFilter(warn_of_garbage)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk thousands of tests.


@pytest.fixture
def caplog(caplog):
    """A server logs through a queue, so each look at the log first waits for that to empty."""
    from bucketwheel.server.log_queue import flush_logs

    class Flushing(type(caplog)):
        @property
        def handler(self):
            flush_logs()
            return super().handler

    caplog.__class__ = Flushing
    return caplog


@pytest.fixture
def server_settings():
    """What serve() starts from. A folder overrides this to run its tests in several ways."""
    return {}


@pytest.fixture
def serve(server_settings):
    """serve(app, **settings) starts a server, which is drained and stopped after the test."""
    with _serving(server_settings) as serve:
        yield serve


@contextlib.contextmanager
def _serving(server_settings):
    from support.harness import Harness

    with contextlib.ExitStack() as running:

        def serve(app, **settings):
            harness = Harness(app, **server_settings | settings)
            running.callback(harness.close)
            return harness

        yield serve


@pytest.fixture
def cluster(server_settings):
    """cluster.add(app, **settings) starts a node. They all share one store, in memory."""
    from support.cluster import Cluster, SharedMemory

    with SharedMemory().running() as store, _serving(server_settings) as serve:
        yield Cluster(serve, store)


@pytest.fixture
def gate(serve):
    """A closed gate. Depending on serve makes it open before the servers drain."""
    from support.waiting import Gate

    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture(scope="session")
def tls_settings(tmp_path_factory):
    """Settings for a server that support.certificates.client_context() trusts."""
    from support.certificates import write_server_files

    return write_server_files(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    """One member, for tests that do it no harm."""
    from support.etcd import Etcd

    with Etcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
def etcd(shared_etcd):
    """Settings that join the shared etcd, under a prefix that no other test has."""
    return shared_etcd.settings()


@pytest.fixture(scope="session")
def shared_postgres():
    """One server, for tests that do it no harm."""
    from support.postgres import Postgres

    with Postgres() as running:
        yield running


@pytest.fixture
def postgres_url(shared_postgres):
    """That of an empty schema which no other test has."""
    return shared_postgres.new_url()


def pytest_terminal_summary(terminalreporter):
    from support import mosquitto, postgres
    from support.etcd import MISSING

    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(MISSING in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{MISSING}, so coordination was tested only in memory ({count} skipped). "
            "Install etcd, or on Debian run .ci/install-etcd.",
            yellow=True,
        )
    if count := sum(postgres.MISSING in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{postgres.MISSING} ({count} skipped). "
            "Install it, or on Debian run .ci/install-server postgresql initdb.",
            yellow=True,
        )
    if count := sum(mosquitto.MISSING in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{mosquitto.MISSING} ({count} skipped). "
            "Install it, or on Debian run .ci/install-server mosquitto mosquitto.",
            yellow=True,
        )
