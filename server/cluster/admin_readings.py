"""A device's readings in a cluster, where each server that it has visited has stored some.

The workers of a supervisor share one file, so one of them is asked. It runs on the node's loop.
"""

from collections.abc import Mapping

import msgspec

from bucketwheel.server.cluster.admin_known import absent_servers, ask_each_server
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, NotDelivered
from bucketwheel.server.cluster.rpc.peers import LEFT, Failures, Peers
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.readings.pages import ReadingsPage, ReadingsQuery, read_page
from bucketwheel.server.runtime import Runtime

SEARCH_SECONDS = 30.0

READINGS = Call("readings.page", ReadingsQuery, ReadingsPage, needs_lease=False)


def answer_readings(runtime: Runtime, peers: Peers) -> None:
    def read(query: ReadingsQuery) -> ReadingsPage:
        return read_page(runtime.settings.store, runtime.readings_folder, query)

    peers.answer(READINGS, lambda query: on_a_thread(lambda: read(query), peers.node.calls))


async def pages_of_servers(
    peers: Peers, query: ReadingsQuery, places: Mapping[str, int] | None
) -> tuple[dict[str, ReadingsPage], Failures]:
    """As AdminBackend.readings(). A store is named after its server."""
    pages: dict[str, ReadingsPage] = {}

    async def read(member: Member) -> None:
        asked = msgspec.structs.replace(query, after=places[member.server] if places else 0)
        pages[member.server] = await peers.call(member, READINGS, asked, SEARCH_SECONDS)

    members = [each for each in peers.everyone() if places is None or each.server in places]
    failures = await ask_each_server(peers, members, read)
    if places is None:
        return pages, {**failures, **absent_servers(peers, members)}
    unanswered = places.keys() - pages.keys() - {each.server for each in failures}
    gone = {Member(name=x, server=x): NotDelivered(f"node {x} {LEFT}") for x in unanswered}
    return pages, {**failures, **gone}
