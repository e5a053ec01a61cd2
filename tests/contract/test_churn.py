"""All the promises at once, while devices come and go in every way they can."""

import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.apps import app_with_login, note_disconnects

DEVICES, VISITS = 4, 25


def come_and_go(server, name, seed):
    """Return the frames that the device sent, and those of them that were acknowledged."""
    choose = random.Random(seed)
    sent, acknowledged = [], []
    for _ in range(VISITS):
        peer = server.log_in(name)
        frames = [b"%s %d" % (name.encode(), len(sent) + n) for n in range(choose.randint(1, 12))]
        sent += frames
        peer.send_lines(*frames)
        awaited = frames[: choose.randint(0, len(frames))]
        assert peer.read_lines(len(awaited)) == awaited
        acknowledged += awaited
        choose.choice([peer.close, peer.reset, peer.half_close, lambda: None])()
    return sent, acknowledged


@pytest.mark.parametrize("batch", [None, 5])
@pytest.mark.parametrize("identify", [False, True], ids=["login", "identify"])
def test_churn_loses_doubles_and_reorders_nothing(serve, batch, identify):
    app = app_with_login()
    note_disconnects(app)
    handled = collections.defaultdict(list)

    def message(device, frame):
        time.sleep(0)
        handled[device.id].append(frame)
        return frame

    if batch:
        app.message(batch=batch)(lambda device, frames: [message(device, f) for f in frames])
    else:
        app.message(message)
    if identify:
        app.identify(lambda connection, frame: f"{connection.id}/sensor")

    server = serve(app, device_backlog=3, max_offline_devices=1, buckets=2)
    names = [f"meter-{number}" for number in range(DEVICES)]
    with ThreadPoolExecutor(DEVICES) as pool:
        stories = list(pool.map(come_and_go, [server] * DEVICES, names, range(DEVICES)))
    server.close()

    for name, (sent, acknowledged) in zip(names, stories, strict=True):
        seen = handled[f"{name}/sensor" if identify else name]
        # A reset may destroy frames that the server had not read, but no acknowledged one.
        assert seen == [frame for frame in sent if frame in seen]
        assert set(acknowledged) <= set(seen)
    server.expect(connections=0, buffered_bytes=0, table_depth=0, errors=0)
