"""Follow the tutorial: save its files, run its commands, and compare what they print.

The server gets a free port, and locust fewer users for a shorter time. In expected output, `...`
stands for any text.
"""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.collector import converse
from support.pages import ROOT, blocks
from support.process import COMMAND, environment, serving

BLOCKS = list(blocks(ROOT / "docs/tutorial.md"))
NETCAT = " | nc -N 127.0.0.1 7450; echo"


class Reader:
    """Someone with two terminals in one folder."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.stack = stack
        self.server = None
        self.variables = environment()
        self.variables["PATH"] = f"{Path(COMMAND).parent}:{self.variables['PATH']}"

    def follow(self, block):
        if block.language == "python":
            self.save(block.text)
        elif block.language == "sh":
            self.restart(block.text)
        else:
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block.text, re.M):
                pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
                printed = self.type(command).strip()
                assert re.fullmatch(pattern, printed, re.DOTALL), f"{command}\n{printed}"

    def save(self, code):
        name, continued = re.match(r"# (\w+\.py)(, continued)?\n", code).groups()
        with (self.folder / name).open("a" if continued else "w") as file:
            file.write(code)

    def restart(self, command):
        self.stop()
        arguments = shlex.split(command.removeprefix("bucketwheel serve"))
        self.server = self.stack.enter_context(serving(*arguments, cwd=self.folder))

    def stop(self):
        if self.server:
            assert self.server.stop() == 0, self.server.output

    def type(self, command):
        if command.endswith(NETCAT):
            sent = self.shell(command.removesuffix(NETCAT)).encode()
            return b"\n".join(converse(self.server.port, sent)).decode()
        if assignment := re.fullmatch(r"(\w+)=\$\((.*)\)", command):
            self.variables[assignment[1]] = self.shell(assignment[2]).strip()
            return ""
        if command.startswith("bucketwheel locust"):
            smaller = f"--users 10 --run-time 2s --host tcp://127.0.0.1:{self.server.port}"
            summary = self.shell(f"{command} {smaller} 2>&1")
            for row in "login", "reading":
                assert re.search(rf"{row} +[1-9]\d* +0\(0.00%\)", summary), summary
            return summary
        return self.shell(command)

    def shell(self, command):
        done = subprocess.run(
            command, shell=True, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture
def reader(tmp_path):
    with ExitStack() as stack:
        yield Reader(tmp_path, stack)


def test_the_first_step(reader):
    for block in BLOCKS:
        if block.heading.startswith("1."):
            reader.follow(block)
    reader.server.expect("connection-1 b'1 -18.5'")


def test_the_finished_app_passes_the_tutorial_s_own_tests(reader):
    for block in BLOCKS:
        if block.language == "python" or "openssl rand" in block.text or "$ pytest" in block.text:
            reader.follow(block)
    assert (reader.folder / ".pytest_cache").exists()


@pytest.mark.slow
def test_every_step_in_order(reader):
    for block in BLOCKS:
        if block.heading[0].isdigit():
            reader.follow(block)
    reader.stop()
    assert "now thread-per-object" in reader.server.output
    assert reader.variables["TOKEN"] not in reader.server.output
