"""A real mosquitto on loopback, and a subscriber that gathers what it is sent."""

import base64
import contextlib
import getpass
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from importlib.util import find_spec
from pathlib import Path

from support import certificates
from support.servers import require_server, reserve_port
from support.waiting import PATIENCE, eventually

MISSING = "mosquitto or paho-mqtt is not installed"
USER, PASSWORD = "fleet", "s3same/open"


def _program(name):
    """.ci/install-server leaves it in build/, and Debian in /usr/sbin."""
    unpacked = Path(__file__).parents[2] / "build/mosquitto/bin"
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{unpacked}")


def _hashed(password):
    """As `mosquitto_passwd -H sha512` writes it."""
    salt = os.urandom(12)
    digest = hashlib.sha512(password.encode() + salt).digest()
    return f"$6${base64.b64encode(salt).decode()}${base64.b64encode(digest).decode()}"


class Mosquitto:
    """`port` is open to all, and keeps `messages`. `tls_port` needs TLS and a password."""

    def __init__(self, folder, *lines, acl=None):
        require_server(_program("mosquitto") and find_spec("paho"), MISSING)
        self.messages = []  # Each topic, with its payload decoded.
        self._cleanup = contextlib.ExitStack()
        self._folder, self._lines, self._acl = folder / "mosquitto", lines, acl
        self._process = self._subscriber = None

    def __enter__(self):
        with self._cleanup:
            self._folder.mkdir()
            self.port, self.tls_port = reserve_port(self._cleanup), reserve_port(self._cleanup)
            self.url = f"mqtt://127.0.0.1:{self.port}"
            self.ca_file = certificates.write_authority(self._folder)
            certificates.write_server_files(self._folder)
            (self._folder / "passwords").write_text(f"{USER}:{_hashed(PASSWORD)}\n")
            self.allow(self._acl or "#")
            lines = [
                f"user {getpass.getuser()}",
                "per_listener_settings true",
                "max_queued_messages 0",
                *self._lines,
                f"listener {self.port} 127.0.0.1",
                "allow_anonymous true",
                "acl_file acl",
                f"listener {self.tls_port} 127.0.0.1",
                "password_file passwords",
                "certfile cert.pem",
                "keyfile key.pem",
            ]
            (self._folder / "conf").write_text("\n".join(lines) + "\n")
            self._cleanup.callback(self.crash)
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def readings(self):
        return [reading for _, reading in self.messages]

    def allow(self, topics):
        """Where anyone may publish."""
        (self._folder / "acl").write_text(f"topic read #\ntopic write {topics}\n")
        if self._process:
            self._process.send_signal(signal.SIGHUP)

    def start(self):
        """Return once the subscriber is listening."""
        from paho.mqtt.client import CallbackAPIVersion, Client

        with (self._folder / "log").open("ab") as log:
            command = [_program("mosquitto"), "-c", "conf"]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

        def is_ready():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.tls_port)) == 0

        eventually(is_ready)
        is_subscribed = threading.Event()
        self._subscriber = client = Client(CallbackAPIVersion.VERSION2)
        client.on_subscribe = lambda *_: is_subscribed.set()
        client.on_message = lambda _, __, x: self.messages.append((x.topic, json.loads(x.payload)))
        client.connect("127.0.0.1", self.port)
        client.subscribe("#")
        client.loop_start()
        assert is_subscribed.wait(PATIENCE)

    def crash(self):
        if self._subscriber:
            self._subscriber.disconnect()
            self._subscriber.loop_stop()
        if self._process:
            self._process.kill()
            self._process.wait(PATIENCE)
        self._process = self._subscriber = None
