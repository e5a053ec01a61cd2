"""Check the installation that runs this script. `make test-install` runs it; pytest does not."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import bucketwheel.fastcore
from support.collector import converse
from support.process import COMMAND, run, serving

SERVER_PY = """
from bucketwheel.server import App
app = App()
app.message(lambda device, frame: frame.upper())
"""

package = Path(bucketwheel.fastcore.__file__).parents[1]
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
assert (package / "py.typed").exists() and (package / "fastcore/framers/lines.pyi").exists()
assert (package / "clients/console/console.css").exists()

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "server.py").write_text(SERVER_PY)
    for command in ([COMMAND], [sys.executable, "-m", "bucketwheel"]):
        for target in ("server:app", "server.py"):
            with serving(target, cwd=folder, command=command) as server:
                assert converse(server.port, b"hi\n") == [b"HI"]
                assert server.stop() == 0, server.output

    with serving(cwd=folder) as server:
        assert converse(server.port, b"HELLO meter-1\n21.5\n") == [b"OK", b"OK"]
        assert run("readings", cwd=folder).stdout.endswith("meter-1  21.5\n")
        fleet = run("simulate", "--port", server.port, "--devices", 3, "--seconds", 1, cwd=folder)
        assert fleet.returncode == 0, fleet.stdout + fleet.stderr

        missing = run("locust", cwd=folder)
        assert missing.returncode == 2, missing.stdout + missing.stderr
        install = shlex.split(missing.stderr.partition("Install it with: ")[2])
        constraints = Path(__file__).parents[1] / "constraints.txt"
        subprocess.run([*install, "--quiet", "--constraint", constraints], check=True)
        host = f"tcp://127.0.0.1:{server.port}"
        load = run("locust", "--host", host, "--headless", "--run-time", 2, "Steady", cwd=folder)
        assert load.returncode == 0, load.stdout + load.stderr
        assert " locust-" in run("readings", cwd=folder).stdout
