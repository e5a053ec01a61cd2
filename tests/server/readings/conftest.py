from contextlib import closing
from types import SimpleNamespace

import pytest

from bucketwheel.server.readings import segments
from bucketwheel.server.readings.search import Selection, SqliteSearch
from bucketwheel.server.readings.upkeep import SqliteUpkeep
from bucketwheel.server.urls import ServiceUrl
from support.readings import opened


@pytest.fixture
def small_segments(monkeypatch):
    query = segments.FIRST_UNINDEXED_ID.replace(str(segments.SEGMENT_IDS), "16")
    monkeypatch.setattr(segments, "FIRST_UNINDEXED_ID", query)
    monkeypatch.setattr(segments, "SEGMENT_IDS", 16)


@pytest.fixture(params=["sqlite", "sqlite, row by row", "postgresql"])
def either(request, tmp_path, small_segments, monkeypatch):
    """Each kind of store, with the same few functions."""
    if request.param != "postgresql":
        path = tmp_path / "readings.db"
        with opened(path) as store:
            upkeep = SqliteUpkeep(store, keep=None)
            yield _either(
                write=store.write,
                index=lambda: list(upkeep.one_round()),
                delete_before=upkeep.delete_before,
                search=lambda selection: SqliteSearch(
                    path, selection, shares_gil=request.param == "sqlite"
                ),
                settings={"data_dir": tmp_path},
            )
        return

    url = ServiceUrl(request.getfixturevalue("postgres_url"))
    from bucketwheel.server.readings.postgres import PostgresStore
    from bucketwheel.server.readings.postgres_search import PostgresSearch

    monkeypatch.setattr("bucketwheel.server.readings.postgres_search.FEW", 5)
    with closing(PostgresStore(url)) as store:
        store.open()
        yield _either(
            write=store.write,
            index=lambda: None,
            delete_before=store.delete_before,
            search=lambda selection: PostgresSearch(url, selection, follows=True),
            settings={"store": url},
        )


def _either(**parts):
    def find(last=None, **selection):
        with closing(parts["search"](Selection(**selection))) as search:
            return list(search.unread(last))

    return SimpleNamespace(find=find, **parts)
