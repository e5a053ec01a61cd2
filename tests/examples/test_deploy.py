"""The alert rules, and as much of the container files as can be run with no container."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.admin import get
from support.collector import converse
from support.examples import EXAMPLES
from support.process import run, serving
from support.servers import require_server
from support.waiting import eventually

DEPLOY = EXAMPLES / "deploy"
RULES = DEPLOY / "alerts.yml"
RULE_TESTS = Path(__file__).with_name("alerts_test.yml")

APP = """
from bucketwheel.server import App, Reading
app = App()
app.message(lambda device, frame: app.readings.put(Reading(device.id, frame)) or b"OK")

@app.job
def reboot(device): ...
"""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("check", "rules", RULES), ("test", "rules", RULE_TESTS)])
def test_promtool_passes_the_rules(arguments):
    advice = "promtool is not installed: on Debian run .ci/install-server prometheus promtool"
    require_server(shutil.which("promtool"), advice)
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_test():
    alerts = set(re.findall(r"- alert: (\w+)", RULES.read_text()))
    assert alerts and alerts == set(re.findall(r"- alertname: (\w+)", RULE_TESTS.read_text()))


@pytest.mark.slow
def test_every_metric_that_the_rules_name_exists(tmp_path):
    named = set(re.findall(r"bucketwheel_\w+", RULES.read_text()))
    (tmp_path / "app.py").write_text(APP)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        target = f"http://127.0.0.1:{refusing.getsockname()[1]}/"
        flags = "--health-port", 0, "--processes", 2, "--forward", target, "--drain-timeout", "1s"
        with serving("app.py", *flags, cwd=tmp_path) as server:
            url = server.expect(r"/metrics are at (\S+),")[1]
            assert converse(server.port, b"21.5\n") == [b"OK"]

            def missing():
                families = text_string_to_metric_families(get(url, "/metrics")[1])
                return named - {sample.name for each in families for sample in each.samples}

            try:
                eventually(lambda: not missing())
            finally:
                assert named and missing() == set()


@pytest.mark.slow
def test_the_image_s_variables_and_the_pod_s_arguments_serve_its_probes(tmp_path):
    """With free ports on loopback, and this test's folder in place of the volumes."""
    dockerfile, pod = (DEPLOY / "Dockerfile").read_text(), (DEPLOY / "kubernetes.yml").read_text()
    env = dict(re.findall(r"(BUCKETWHEEL_\w+)=(\S+)", dockerfile))
    assert f"{{name: health, containerPort: {env['BUCKETWHEEL_HEALTH_PORT']}}}" in pod
    assert env["BUCKETWHEEL_HOST"] == "0.0.0.0"
    env |= {"BUCKETWHEEL_HOST": "127.0.0.2", "BUCKETWHEEL_HEALTH_PORT": "0"}
    env["BUCKETWHEEL_DATA_DIR"] = f"{tmp_path}{env['BUCKETWHEEL_DATA_DIR']}"
    (tmp_path / "data").mkdir()
    (tmp_path / "device-secret").write_text("0123456789abcdef")
    arguments = re.search(r"args: \[(.*)\]", pod)[1].replace("/secrets/", "").split(", ")

    with serving(*arguments, cwd=tmp_path, env=env) as server:
        url = server.expect(r"/metrics are at (http://127.0.0.2:\d+),")[1]
        probes = re.findall(r"httpGet: \{path: (\S+), port: health\}", pod)
        assert [get(url, path) for path in probes] == [(200, "ok\n")] * 3
        assert run("status", cwd=tmp_path, env=env).returncode == 0
        assert server.stop() == 0
