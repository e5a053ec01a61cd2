import math

import pytest

from bucketwheel.loadtest.benchmarks import postgres, rsyslog
from bucketwheel.loadtest.benchmarks.rounds import Pace
from bucketwheel.loadtest.benchmarks.syslog import measure_syslog
from support.servers import require_server


@pytest.mark.slow
@pytest.mark.timeout(180)  # It starts six servers, and opens 303 connections one by one.
def test_each_receiver_stores_every_message():
    require_server(postgres.programs(), postgres.MISSING)
    require_server(rsyslog.rsyslogd("imptcp", "ompgsql"), rsyslog.MISSING)
    columns = measure_syslog(Pace(rounds=1, scale=0.005, deadline=math.inf))  # Raises if not.
    cells = [cell for column in columns.values() for cell in column.values()]
    assert len(cells) == 6
    assert all(cell.median() > 0 for cell in cells)
