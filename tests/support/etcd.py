"""A real etcd on loopback, whose members can be killed, frozen, cut off and started again."""

import base64
import contextlib
import functools
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import uuid

from bucketwheel.server.cluster.store import etcd as etcd_package
from support import certificates
from support.relay import Relay
from support.servers import require_server, reserve_port
from support.waiting import PATIENCE, eventually

MISSING = "etcd is not on the PATH"
USER, PASSWORD = "node", "correct horse"
ROOT = "root:battery-staple"


def require_etcd():
    require_server(shutil.which("etcd"), MISSING)


@functools.cache
def has_lease_faults():
    """Whether the etcd on the PATH is one on which a lease gets a grace period."""
    said = subprocess.check_output(["etcd", "--version"], env=_environment(), text=True)
    return etcd_package.has_lease_faults(said.split()[2])


def _environment():
    environment = {"PATH": os.environ["PATH"]}
    if (machine := os.uname().machine) in ("aarch64", "arm64"):
        environment["ETCD_UNSUPPORTED_ARCH"] = machine.replace("aarch", "arm")
    return environment


class Etcd:
    """`with Etcd(folder, members=3) as etcd:` returns once every member answers.

    With `tls`, clients need a certificate too. With `auth`, they need a password, and may use only
    the prefix that settings() gives. With `isolable`, isolate() works.
    """

    def __init__(
        self,
        folder,
        members=1,
        *,
        tls=False,
        auth=False,
        isolable=False,
        election_ms=None,
        flags=(),
    ):
        require_etcd()
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.tls, self.auth, self.isolable = folder, tls, auth, isolable
        self.cleanup = contextlib.ExitStack()
        self.members = [Member(self, f"member-{number}") for number in range(members)]
        self.urls = [member.url for member in self.members]
        self.has_users = False
        self._client_files = {}
        election_ms = election_ms or (50 if members == 1 else 500)
        self.flags = [
            f"--initial-cluster={','.join(f'{m.name}={m.peer_url}' for m in self.members)}",
            f"--election-timeout={election_ms}",
            f"--heartbeat-interval={election_ms // 10}",
            "--pre-vote",
            "--bcrypt-cost=4",
            "--logger=zap",
            *(self._write_certificates() if tls else []),
            *flags,
        ]

    def __enter__(self):
        with self.cleanup:
            for member in self.members:
                member.start(wait=False)
            for member in self.members:
                member.wait_until_ready()
            if self.auth:
                self._enable_auth()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def settings(self):
        """Keywords for Settings or Server. Each call has a prefix of its own, unless `auth`."""
        settings = {"etcd": ",".join(self.urls), "etcd_prefix": f"test-{uuid.uuid4().hex[:12]}"}
        if self.auth:
            password = self.folder / "password"
            settings |= {"etcd_prefix": "fleet", "etcd_user": USER, "etcd_password_file": password}
        return settings | self._client_files

    def leader(self):
        """The member that leads, once one does."""
        return eventually(lambda: next((m for m in self.members if m.leads()), None))

    def isolate(self, member):
        """Cut it off from the other members. Clients still reach it."""
        for each in self.members:
            # A member names itself in the headers of each request to another.
            each.relay.cut(b"" if each is member else f": {member.peer_url}\r\n".encode())

    def mend(self):
        for member in self.members:
            member.relay.mend()

    def call(self, path, **request):
        """Call the JSON gateway, as root if there are users. Keys and values are base64."""
        return self.leader().call_as_root(path, request)

    def add_learner(self):
        """Start one more member, which has no vote and answers few calls."""
        learner = Member(self, "learner")
        self.call("cluster/member/add", peerURLs=[learner.peer_url], isLearner=True)
        self.flags[0] += f",{learner.name}={learner.peer_url}"
        self.flags.append("--initial-cluster-state=existing")
        learner.start()
        return learner

    def _write_certificates(self):
        own = certificates.write_server_files(self.folder, common_name=None)
        authority = certificates.write_authority(self.folder)
        # The same pair serves as a client's. The gateway refuses one that has a common name.
        self._client_files = {
            "etcd_ca": authority,
            "etcd_cert": own["tls_cert"],
            "etcd_key": own["tls_key"],
        }
        return [
            f"--cert-file={own['tls_cert']}",
            f"--key-file={own['tls_key']}",
            f"--trusted-ca-file={authority}",
            "--client-cert-auth",
        ]

    def _enable_auth(self):
        (self.folder / "password").write_text(f"{PASSWORD}\n")
        call = self.members[0].call
        for name, password in (ROOT.split(":"), (USER, PASSWORD)):
            call("auth/user/add", {"name": name, "password": password})
            call("auth/role/add", {"name": name})
            call("auth/user/grant", {"user": name, "role": name})
        prefix = {"key": encoded("/fleet/"), "range_end": encoded("/fleet0")}
        call("auth/role/grant", {"name": USER, "perm": {"permType": "READWRITE", **prefix}})
        call("auth/enable", {})
        self.has_users = True


class Member:
    def __init__(self, etcd, name):
        self.name, self._etcd, self._process = name, etcd, None
        self._is_frozen = False
        self.port = reserve_port(etcd.cleanup)
        self.url = f"{'https' if etcd.tls else 'http'}://127.0.0.1:{self.port}"
        self.peer_url = self._own_peer_url = f"http://127.0.0.1:{reserve_port(etcd.cleanup)}"
        self.data_dir, self._log = etcd.folder / name, etcd.folder / f"{name}.log"
        if etcd.isolable:
            self.relay = etcd.cleanup.enter_context(Relay(self._own_peer_url))
            self.peer_url = self.relay.url
        etcd.cleanup.callback(self.kill)

    def start(self, wait=True):
        """Start it, or after kill() start it again with its data."""
        command = [
            "etcd",
            f"--name={self.name}",
            f"--data-dir={self.data_dir}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self._own_peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            *self._etcd.flags,
        ]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=_environment())
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, self._log.read_text()
            return self._status().get("leader")

        eventually(is_ready)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait(PATIENCE)
        self._process, self._is_frozen = None, False

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        self._is_frozen = True

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
        self._is_frozen = False

    def leads(self):
        status = self._status() if self._process and not self._is_frozen else {}
        return "leader" in status and status["leader"] == status["header"]["member_id"]

    def call(self, path, request, headers=None):
        if self._etcd.tls:
            files = self._etcd.settings()
            context = ssl.create_default_context(cafile=files["etcd_ca"])
            context.load_cert_chain(files["etcd_cert"], files["etcd_key"])
            link = http.client.HTTPSConnection(
                "127.0.0.1", self.port, timeout=PATIENCE, context=context
            )
        else:
            link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(link):
            link.request("POST", f"/v3/{path}", json.dumps(request), headers or {})
            response = link.getresponse()
            if response.status != 200:
                raise OSError(f"{path}: {response.read()}")
            return json.load(response)

    def call_as_root(self, path, request):
        if not self._etcd.has_users:
            return self.call(path, request)
        name, password = ROOT.split(":")
        login = self.call("auth/authenticate", {"name": name, "password": password})
        return self.call(path, request, {"Authorization": login["token"]})

    def _status(self):
        try:
            return self.call_as_root("maintenance/status", {})
        except (OSError, http.client.HTTPException):
            return {}


def encoded(text):
    return base64.b64encode(text.encode()).decode()
