"""The benchmarks' scratch PostgreSQL, which a test can also crash and start again."""

import os
import signal
import uuid

import psutil

from bucketwheel.loadtest.benchmarks import postgres
from bucketwheel.loadtest.benchmarks.postgres import MISSING, PASSWORD, query
from support.servers import require_server
from support.waiting import PATIENCE, eventually

__all__ = ["MISSING", "PASSWORD", "Postgres", "query"]


class Postgres(postgres.Postgres):
    def __init__(self):
        require_server(postgres.programs(), MISSING)
        super().__init__()

    def new_url(self):
        """With an empty schema of its own, which is much quicker to make than a database."""
        schema = f"test_{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    def crash(self):
        """kill -9 for each of its processes."""
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no more of them.
        os.waitpid(self.process.pid, os.WUNTRACED)
        children = psutil.Process(self.process.pid).children()
        for child in children:
            child.kill()
        # They stay zombies, since their parent is stopped. By then they have let go of its memory.
        eventually(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in children))
        self.process.kill()
        self.process.wait(PATIENCE)

    def use_up_transaction_ids(self):
        """It then refuses every write, to avoid a wraparound."""
        self.sql("CREATE TABLE unreadable (a integer)")
        [(file,)] = self.sql("SELECT pg_relation_filepath('unreadable')")
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE)
        (self.folder / "data" / file).unlink()  # So that autovacuum cannot free the old ids.
        assert self._run("pg_resetwal", "-x", str(2**31 - 2**19), "data").wait() == 0, self.log
        self.start()
