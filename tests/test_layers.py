"""What import-linter cannot see: which modules really load, and what a class name means."""

import re
from collections import Counter
from contextlib import closing
from pathlib import Path

from support.peer import Peer
from support.process import serving

ROOT = Path(__file__).parents[1]

APP = """
import sys
from bucketwheel.server import App
app = App()

@app.job
def job(device):
    pass

@app.message
def loaded(device, frame):
    if frame == b"lock":
        with app.lock("name"):
            pass
    names = [name for name in sys.modules.copy() if name.startswith("bucketwheel.server.")]
    return " ".join({name.split(".")[2] for name in names}).encode()
"""


def test_a_lone_server_never_loads_the_cluster(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with serving("app.py", cwd=tmp_path) as server, closing(Peer(server.port)) as peer:
        before, after = (set(peer.ask(frame).decode().split()) for frame in (b"look", b"lock"))
    assert {"admin", "jobs"} <= before
    assert not before & {"cluster", "cluster_wiring", "supervisor"}
    assert after == before


def test_a_class_name_means_one_thing():
    names = Counter(
        name
        for folder in ("server", "paradigms", "fastcore")
        for source in (ROOT / folder).rglob("*")
        if source.suffix in (".py", ".pyx")
        for name in re.findall(r"^(?:cdef )?class (\w+)", source.read_text(), re.MULTILINE)
    )
    assert names["Server"] == 1
    assert [name for name, count in names.items() if count > 1] == []
