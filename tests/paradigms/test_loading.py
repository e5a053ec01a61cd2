"""Choosing a paradigm by name, and a user's own."""

import sys
import threading

import pytest

from bucketwheel.paradigms import Paradigm
from bucketwheel.paradigms.names import UnknownName, paradigms
from bucketwheel.server import StartupError
from support.apps import app_with_login, echo_app
from support.harness import PARADIGMS
from support.peer import lines, numbered

ONE_THREAD = """
import threading

from bucketwheel.paradigms import Paradigm

class OneThread(Paradigm):
    def run(self):
        threading.current_thread().name = "the only thread"
        while turn := self.turns.fetch():
            turn.run()

class Unrelated:
    pass
"""


@pytest.fixture
def users_module(tmp_path, monkeypatch):
    source = tmp_path / "my_paradigms.py"
    source.write_text(ONE_THREAD)
    monkeypatch.syspath_prepend(tmp_path)
    yield source
    sys.modules.pop("my_paradigms", None)


def test_a_users_paradigm_is_loaded_by_module_and_class(serve, users_module):
    app = app_with_login()
    app.message(lambda device, frame: threading.current_thread().name.encode())
    server = serve(app, paradigm="my_paradigms:OneThread")
    assert [server.log_in(name).ask(b"who") for name in "aba"] == [b"the only thread"] * 3


def test_a_users_paradigm_may_be_a_class_that_starts_threads(serve, gate):
    class TwoThreads(Paradigm):
        def run(self):
            self.threads.start(self.work)
            self.work()

        def work(self):
            while turn := self.turns.fetch():
                turn.run()

    server = serve(echo_app(gate), paradigm=TwoThreads)
    server.connect().send_lines(b"wait")
    gate.expect()
    peer = server.connect()
    peer.send_lines(*numbered(500))
    assert peer.finish() == lines(numbered(500))


def test_a_mistyped_name_lists_the_choices(serve):
    with pytest.raises(StartupError, match="thread-pol") as refusal:
        serve(echo_app(), paradigm="thread-pol")
    assert all(name in str(refusal.value) for name in PARADIGMS)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("my_paradgims:OneThread", "my_paradgims"),
        ("my_paradigms:OneTread", "OneTread"),
        ("my_paradigms:Unrelated", "Paradigm"),
        ("my_paradigms:", "my_paradigms"),
        (":OneThread", "OneThread"),
    ],
)
def test_a_wrong_module_or_class_is_named(users_module, name, cause):
    with pytest.raises(UnknownName, match=cause):
        paradigms.load(name)


def test_an_error_inside_the_users_module_stays_its_own(users_module):
    users_module.write_text("import a_library_that_is_missing")
    with pytest.raises(ModuleNotFoundError, match="a_library_that_is_missing"):
        paradigms.load("my_paradigms:OneThread")
