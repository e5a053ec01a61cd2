"""What the command line tells a newcomer, and the forms that all its commands share."""

import re
import shlex
import subprocess

import pytest
from rich.console import Console

from bucketwheel.__main__ import COMMANDS, command_line
from bucketwheel.paradigms import PARADIGMS
from bucketwheel.server.settings import TOPICS
from support.process import run, serving

NAMES = [path.partition(":")[2] for path, _, _ in COMMANDS]
JOB_ACTIONS = ["submit", "list", "show", "stop", "resume", "cancel", "restart"]


def help_of(command):
    console = Console(width=200)
    with console.capture() as captured:
        command_line().help_print(command.split(), console=console)
    return captured.get()


def arguments_of(line):
    _, bound, _ = command_line().parse_args(shlex.split(line), exit_on_error=False)
    return bound.arguments


def test_serve_groups_its_flags_and_explains_each_paradigm():
    text = help_of("serve")
    titles = [topic.title for topic in TOPICS]
    assert [each for each in re.findall(r"╭─ (.*?) ─", text) if each in titles] == titles
    for name in PARADIGMS:
        assert re.search(rf"{name}: \w+", text)


@pytest.mark.parametrize("command", NAMES + [f"job {action}" for action in JOB_ACTIONS])
def test_each_command_shows_an_example_that_it_accepts(command):
    example = re.search(r"Example: bucketwheel (.*)", help_of(command))[1]
    assert example.startswith(command)
    assert arguments_of(example)


@pytest.mark.parametrize(
    "line",
    [
        "top --interval",
        "send meter-1 hi --timeout",
        "simulate --seconds",
        "simulate --timeout",
        "compare --seconds",
        "compare --timeout",
        "plan --watch",
    ],
)
def test_every_time_takes_a_unit(line):
    name = line.rpartition("--")[2]
    typed = ["1m", "500ms", "1.5", "2 S", "1d"]
    seconds = [arguments_of(f"{line} '{each}'")[name] for each in typed]
    assert seconds == [60, 0.5, 1.5, 2, 86400]


def test_set_takes_flags_too_and_the_config_file_names_the_app(tmp_path):
    app = "from bucketwheel.server import App\napp = App()\napp.message(lambda device, frame: None)"
    (tmp_path / "meters.py").write_text(app)
    (tmp_path / "settings.toml").write_bytes(b'\xef\xbb\xbfApp = "meters.py"\r\n')
    config = "--config", "settings.toml"
    with serving(*config, cwd=tmp_path) as server:
        server.expect("It runs meters.py")
        done = run("set", "--paradigm", "thread-per-object", "threads=9", *config, cwd=tmp_path)
        assert done.stdout == "Now thread-per-object with round-robin, on up to 9 threads.\n"
        done = run("set", "--threads", 1, "threads=9", cwd=tmp_path)
        assert "threads is given twice" in done.stderr
    assert "no file other.py" in run("serve", "other.py", *config, cwd=tmp_path).stderr


@pytest.mark.slow
def test_bash_completes_commands_and_flags(tmp_path):
    def completions(*words):
        script = f"""{run("completion", "bash", cwd=tmp_path).stdout}
            COMP_WORDS=(bucketwheel {" ".join(words)}) COMP_CWORD={len(words)}
            _bucketwheel; echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(["bash", "-c", script], text=True).split()

    assert completions("sim") == ["simulate"]
    assert completions("serve", "--para") == ["--paradigm"]
