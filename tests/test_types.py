"""mypy and pyright refuse a beginner's mistakes, and accept what the docs allow."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bucketwheel import clients, server
from bucketwheel.clients.admin import Changes
from bucketwheel.server.settings import CHANGEABLE, DECLARATIONS, AllSettings, ChangeableSettings

ROOT = Path(__file__).parents[1]

IMPORTS = """
from collections.abc import Iterator
from pathlib import Path
from bucketwheel.clients.admin import AdminClient
from bucketwheel.paradigms import ThreadPool
from bucketwheel.server import Accept, App, CloseReason, Connection, Device, Places, Raw, Reject
from bucketwheel.server import Server, Settings
app = App()
"""


def hook(decorator, signature):
    return f"@app.{decorator}\ndef hook{signature}:\n    raise NotImplementedError"


WRONG = {
    "takes_str": hook("message", "(device: Device, frame: str) -> bytes"),
    "returns_str": hook("message", "(device: Device, frame: bytes) -> str"),
    "too_few": hook("message", "(frame: bytes) -> bytes"),
    "too_many": hook("message", "(device: Device, frame: bytes, more: int) -> bytes"),
    "too_few_untyped": hook("message", "(frame)"),
    "list_without_batch": hook("message", "(device: Device, frames: list[bytes]) -> None"),
    "batch_of_bytes": hook("message(batch=9)", "(device: Device, frame: bytes) -> list[bytes]"),
    "batch_with_one_reply": hook("message(batch=9)", "(d: Device, frames: list[bytes]) -> bytes"),
    "async_of_str": "@app.message\nasync def hook(d: Device, f: bytes) -> str:\n    return ''",
    "wrong_record": hook("sink", "(rows: list[int]) -> None") + "\nhook.put('1')",
    "login_of_bool": hook("login", "(connection: Connection, frame: bytes) -> bool"),
    "secret_login_of_bool": hook("login(secret=True)", "(c: Connection, frame: bytes) -> bool"),
    "login_of_a_device": hook("login", "(device: Device, frame: bytes) -> Accept"),
    "identify_of_bytes": hook("identify", "(connection: Connection, frame: bytes) -> bytes"),
    "disconnect_with_no_reason": hook("disconnect", "(device: Device) -> None"),
    "online_with_a_reason": hook("online", "(device: Device, reason: CloseReason) -> None"),
    "online_of_a_connection": hook("online", "(connection: Connection) -> None"),
    "lifespan_with_no_yield": hook("lifespan", "() -> None"),
    "misspelt_setting": "Server(app, prot=0)",
    "misspelt_change": "Server(app).change(thraeds=3)",
    "misspelt_remote_change": "AdminClient('data').change(thraeds=3)",
    "fixed_setting": "Server(app).change(port=1)",
    "id_of_bytes": "Accept(b'17')",
}
RIGHT = {
    "id_of_int": "Accept(17)",
    "handler": hook("message", "(device: Device, frame: bytes) -> Raw | None"),
    "async_handler": "@app.message\nasync def hook(d: Device, f: bytes) -> bytes:\n    return f",
    "sink": hook("sink(batch=9)", "(rows: list[int]) -> None") + "\nhook.put(1)\nhook([1])",
    "untyped": hook("message", "(device, frame)"),
    "called_directly": hook("message", "(d: Device, f: bytes, n: int = 1) -> bytes")
    + "\ndef test(device: Device) -> bytes:\n    return hook(device, b'', n=2)",
    "batch": hook("message(batch=9)", "(device: Device, frames: list[bytes]) -> list[bytes]"),
    "login": hook("login(secret=True)", "(c: Connection, frame: bytes) -> Accept | Reject"),
    "identify": hook("identify", "(connection: Connection, frame: bytes) -> int"),
    "error": hook("error", "(c: Connection, frame: bytes, error: Exception) -> bytes"),
    "disconnect": hook("disconnect", "(device: Device, reason: CloseReason) -> None"),
    "online": hook("online", "(device: Device) -> None"),
    "async_online": "@app.online\nasync def hook(device: Device) -> None:\n    pass",
    "dispatch": hook("dispatch", "(name: str, key: str | int, places: Places) -> int"),
    "setup": hook("setup", "(settings: Settings, hosts: list[str]) -> None"),
    "lifespan": "@app.lifespan\ndef hook() -> Iterator[None]:\n    yield",
    "settings": "Server(app, port=0, max_buffered='64MiB', data_dir=Path(), paradigm=ThreadPool)",
    "change": "Server(app).change(threads=3, max_wait='20ms')",
}


def refused_by_mypy(folder):
    done = check(folder, "mypy", "--follow-imports=silent", "--cache-dir", os.devnull, ".")
    return set(re.findall(r"^(\w+)\.py:\d+: error", done, re.MULTILINE))


def refused_by_pyright(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT / ".src")]}))
    done = json.loads(check(folder, "pyright", "--outputjson", "--pythonpath", sys.executable))
    errors = [each for each in done["generalDiagnostics"] if each["severity"] == "error"]
    return {Path(each["file"]).stem for each in errors}


def check(folder, checker, *arguments):
    # Without the second, pyright asks PyPI for its newest version.
    variables = {"MYPYPATH": str(ROOT / ".src"), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", checker, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize("refused_by", [refused_by_mypy, refused_by_pyright])
def test_a_checker_refuses_each_mistake_and_nothing_else(tmp_path, refused_by):
    for name, code in (WRONG | RIGHT).items():
        (tmp_path / f"{name}.py").write_text(f"{IMPORTS}\n{code}\n")
    assert refused_by(tmp_path) == set(WRONG)


def test_the_keywords_are_the_settings():
    assert AllSettings.__optional_keys__ == set(DECLARATIONS)
    assert ChangeableSettings.__optional_keys__ == Changes.__optional_keys__ == set(CHANGEABLE)


def test_each_class_of_the_server_that_the_docs_name_is_exported():
    defined = {
        name
        for source in (ROOT / "server").rglob("*.py")
        for name in re.findall(r"^class (\w+)", source.read_text(), re.MULTILINE)
    }
    defined -= {*dir(clients), *dir(clients.admin)}  # There the docs mean the client's class.
    pages = [page for page in (ROOT / "docs").glob("*.md") if page.name != "architecture.md"]
    named = {name for page in pages for name in re.findall(r"`([A-Z]\w+)", page.read_text())}
    assert "SettingError" in named & defined
    assert {name for name in named & defined if not hasattr(server, name)} == set()
