"""Every setting of the server, each declared once.

A field here is also a flag (--max-buffered), a variable (BUCKETWHEEL_MAX_BUFFERED), a key in a
config file (max_buffered) and a keyword of Server. A Settings object that exists is valid.
"""

# ruff: noqa: RUF009 (setting() returns a dataclass field)

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar

from bucketwheel.paradigms import Paradigm
from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.paradigms.strategies import Strategy
from bucketwheel.server.errors import SettingError, without_password
from bucketwheel.server.setting_kinds import (
    ADDRESS,
    CIPHERS,
    COUNT,
    DURATION,
    LIFETIME,
    LISTEN_SPECS,
    NAME_OR_CLASS,
    NETWORKS,
    NUMBER,
    PATH,
    POSTGRESQL_URL,
    SWITCH,
    TARGETS,
    TEXT,
    URLS,
    WORD,
    Kind,
    ListenSpec,
    Networks,
    one_of,
    size,
    whole_number,
    whole_seconds,
)
from bucketwheel.server.urls import ServiceUrl

T = TypeVar("T")


@dataclass(frozen=True)
class Topic:
    """A heading of `serve --help`, which declares the settings that stand under it."""

    title: str

    def setting(self, default: T, kind: Kind, help: str, is_changeable: bool = False) -> T:
        declaration = Declaration(self, default, kind, help, is_changeable)
        return field(default=default, metadata={"declaration": declaration})

    def changeable(self, default: T, kind: Kind, help: str) -> T:
        return self.setting(default, kind, help, is_changeable=True)


LISTENING = Topic("Listening")
SCHEDULING = Topic("Paradigm, threads and strategy")
OPERATING = Topic("Data, admin API and logs")
MEMORY = Topic("Memory")
TIMEOUTS = Topic("Time-outs")
SECURITY = Topic("TLS, proxies and tokens")
CLUSTER = Topic("Processes and clusters")
TOPICS = LISTENING, SCHEDULING, OPERATING, MEMORY, TIMEOUTS, SECURITY, CLUSTER


@dataclass(frozen=True)
class Declaration:
    topic: Topic
    default: object
    kind: Kind
    help: str
    is_changeable: bool = False  # On a running server.

    def parse(self, value: object, source: str) -> object:
        """Return the value as Settings holds it. An error calls the setting `source`."""
        if value is None and self.default is None:
            return None
        try:
            return self.kind.parse(value)
        except SettingError:
            raise
        except ValueError:
            shown = "" if self.kind.is_secret else f", not {without_password(repr(value))}"
            raise SettingError(f"{source} must be {self.kind.expected}{shown}.") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a server runs. Each field also takes its text form, such as "256MiB" or "20ms"."""

    host: str = LISTENING.setting("127.0.0.1", ADDRESS, "Address to listen on.")
    port: int = LISTENING.setting(
        7450, whole_number(0, 65535), "Port to listen on; 0 picks a free one."
    )
    listen: tuple[ListenSpec, ...] | None = LISTENING.setting(
        None,
        LISTEN_SPECS,
        "In place of --port: APP=[HOST:]PORT[/udp|/tls], where APP is a built-in protocol, auto, "
        "collector or your own. May be repeated.",
    )
    data_dir: Path | None = OPERATING.setting(
        None, PATH, "Folder to make, lock and keep data in; the command uses ./bucketwheel-data."
    )
    store: ServiceUrl | None = OPERATING.setting(
        None, POSTGRESQL_URL, "Write readings to this PostgreSQL database, in place of readings.db."
    )
    forward: tuple[ServiceUrl | str, ...] | None = OPERATING.setting(
        None, TARGETS, "Send each reading on to this URL or module:function. May be repeated."
    )
    keep: float | None = OPERATING.setting(
        None, LIFETIME, "Delete readings that are older than this, such as 400d."
    )
    admin_port: int | None = OPERATING.setting(
        None, whole_number(0, 65535), "Also serve the admin API on this TCP port, with a token."
    )
    admin_host: str = OPERATING.setting(
        "127.0.0.1", ADDRESS, "Address that the admin port listens on."
    )
    health_port: int | None = OPERATING.setting(
        None, whole_number(0, 65535), "Serve /livez, /readyz and /metrics here, with no token."
    )
    health_host: str | None = OPERATING.setting(
        None, ADDRESS, "Address that the health port listens on; the default is --host."
    )
    paradigm: str | type[Any] = SCHEDULING.changeable(
        "thread-pool",
        NAME_OR_CLASS,
        "Which thread runs a frame: one of the four above, or your own module:Class.",
    )
    threads: int | None = SCHEDULING.changeable(
        None, COUNT, "Most threads that run handlers. Without it, thread-pool sizes itself."
    )
    min_threads: int = SCHEDULING.changeable(1, COUNT, "Threads that thread-pool keeps when idle.")
    objects_per_thread: int = SCHEDULING.changeable(
        1, COUNT, "Devices that thread-per-object gives a thread before it starts the next."
    )
    job_threads: int = SCHEDULING.setting(
        256, whole_number(1, 10_000), "Most threads that run jobs and polls."
    )
    strategy: str | type[Any] = SCHEDULING.changeable(
        "round-robin",
        NAME_OR_CLASS,
        "Whose turn is next: round-robin, fair, priority, deadline, biggest-queue, min-latency, "
        "min-cost, chain, or your own module:Class.",
    )
    max_wait: float = SCHEDULING.changeable(
        5.0, DURATION, "Devices that have waited this long get every fourth turn; 0 turns that off."
    )
    ageing: float = SCHEDULING.changeable(
        1.0, NUMBER, "Priority that a device gains for each second it waits; 0 is strict priority."
    )
    buckets: int = SCHEDULING.setting(
        64, whole_number(1, 65536), "Buckets in the table of waiting devices."
    )
    backlog: int = LISTENING.setting(
        4096, COUNT, "Connections that may wait in the OS to be accepted."
    )
    max_buffered: int = MEMORY.setting(
        256 * 2**20, size(1024), "Bytes that the whole server may buffer before reading pauses."
    )
    device_backlog: int = MEMORY.setting(
        1024, COUNT, "Frames that may wait for one device before its reading pauses."
    )
    max_tasks: int = MEMORY.setting(10_000, COUNT, "Most calls of async hooks under way at once.")
    max_failed: int = MEMORY.setting(
        2**30, size(1024), "Most bytes of failed frames to keep; a device may have a tenth."
    )
    forget_after: float = MEMORY.setting(
        3600.0, DURATION, "How long an offline device's state is kept."
    )
    max_offline_devices: int = MEMORY.setting(
        100_000, whole_number(0), "Most offline devices whose state is kept."
    )
    max_devices: int = MEMORY.setting(
        500_000, COUNT, "Most devices that identify keeps online; past it, idle ones go offline."
    )
    max_known_devices: int = MEMORY.setting(
        1_000_000, COUNT, "Most devices in devices.db; past it, the longest silent are forgotten."
    )
    silent_after: float = OPERATING.setting(
        3600.0, DURATION, "How long a device may send nothing before the metric counts it silent."
    )
    login_timeout: float = TIMEOUTS.setting(
        30.0, DURATION, "How long a peer may take to log in, TLS included; 0 is no limit."
    )
    frame_timeout: float = TIMEOUTS.setting(
        60.0, DURATION, "How long a peer may be silent in mid-frame; 0 is no limit."
    )
    write_timeout: float = TIMEOUTS.setting(
        60.0, DURATION, "How long a peer may take none of its waiting replies; 0 is no limit."
    )
    idle_timeout: float = TIMEOUTS.setting(
        0.0, DURATION, "How long a peer may be silent between frames; 0 is no limit."
    )
    keepalive_idle: int = TIMEOUTS.setting(
        120, whole_seconds(0, 32767), "Silence before TCP keepalive probes a peer; 0 turns it off."
    )
    keepalive_interval: int = TIMEOUTS.setting(
        30, whole_seconds(1, 32767), "Time between keepalive probes."
    )
    keepalive_probes: int = TIMEOUTS.setting(
        4, whole_number(1, 127), "Unanswered keepalive probes that close a connection."
    )
    max_connections: int | None = LISTENING.setting(
        None, COUNT, "Most open connections; the default comes from the descriptor limit."
    )
    slow_handler: float = OPERATING.setting(
        30.0, DURATION, "How long a handler may run before its stack is logged; 0 is no limit."
    )
    log_format: str = OPERATING.setting(
        "text", one_of("text", "json"), "How the command writes its log: text or json."
    )
    log_level: str = OPERATING.setting(
        "info",
        one_of("debug", "info", "warning", "error"),
        "The least that the command logs: debug, info, warning or error.",
    )
    drain_timeout: float = TIMEOUTS.setting(
        30.0, DURATION, "How long a stop, or a new login, may take to drain its sockets."
    )
    tls_cert: Path | None = SECURITY.setting(
        None, PATH, "Serve TLS with this PEM certificate chain. A renewed file needs no restart."
    )
    tls_key: Path | None = SECURITY.setting(
        None, PATH, "Its PEM private key, unless that is in its file."
    )
    tls_client_ca: Path | None = SECURITY.setting(
        None, PATH, "Require a client certificate from an authority in this PEM file."
    )
    tls_ciphers: str | None = SECURITY.setting(
        None, CIPHERS, "The TLS 1.2 cipher suites to accept, in place of Python's own list."
    )
    proxy_from: Networks | None = SECURITY.setting(
        None, NETWORKS, "Peers that must send a PROXY header, and are believed. May be repeated."
    )
    device_secret_file: Path | None = SECURITY.setting(
        None, PATH, "The secret behind the tokens that the collector then requires."
    )
    allow_devices: Path | None = SECURITY.setting(
        None, PATH, "The file of ids that built-in protocols admit. A change needs no restart."
    )
    allow_anonymous: bool = SECURITY.setting(
        False, SWITCH, "Let the collector or a built-in protocol admit anyone beyond loopback."
    )

    processes: int | None = CLUSTER.setting(
        None,
        whole_number(1, 256),
        "Serve from this many worker processes, under a supervisor. Limits count for each.",
    )
    etcd: tuple[str, ...] | None = CLUSTER.setting(
        None, URLS, "Join the cluster whose nodes share this etcd: its members' client URLs."
    )
    etcd_prefix: str = CLUSTER.setting(
        "bucketwheel", WORD, "Sets apart clusters that share an etcd."
    )
    etcd_ca: Path | None = CLUSTER.setting(
        None, PATH, "Trust etcd by the authorities in this PEM file, in place of the system's."
    )
    etcd_cert: Path | None = CLUSTER.setting(
        None, PATH, "The PEM certificate chain to show to etcd."
    )
    etcd_key: Path | None = CLUSTER.setting(
        None, PATH, "Its PEM private key, unless that is in its file."
    )
    etcd_user: str | None = CLUSTER.setting(None, TEXT, "Log in to etcd as this user.")
    etcd_password_file: Path | None = CLUSTER.setting(
        None, PATH, "The file that holds its password."
    )
    node_name: str | None = CLUSTER.setting(
        None, WORD, "This node's name in the cluster; the default is the machine's."
    )
    node_host: str = CLUSTER.setting("127.0.0.1", ADDRESS, "Address to listen on for other nodes.")
    node_port: int = CLUSTER.setting(
        0, whole_number(0, 65535), "Port to listen on for other nodes; 0 picks a free one."
    )
    node_advertise: str | None = CLUSTER.setting(
        None, ADDRESS, "Address at which other nodes reach this one, if it is not node-host."
    )
    node_tls_cert: Path | None = CLUSTER.setting(
        None, PATH, "Use TLS between nodes, with this PEM certificate chain."
    )
    node_tls_key: Path | None = CLUSTER.setting(
        None, PATH, "Its PEM private key, unless that is in its file."
    )
    node_tls_ca: Path | None = CLUSTER.setting(
        None, PATH, "The authority behind the other nodes' certificates, in PEM."
    )
    lease: int = CLUSTER.setting(
        10, whole_seconds(2, 3600), "How long a node that is not heard from keeps its devices."
    )

    def __post_init__(self) -> None:
        for name, declaration in DECLARATIONS.items():
            object.__setattr__(self, name, declaration.parse(getattr(self, name), name))
        if self.threads is not None and self.min_threads > self.threads:
            raise SettingError(
                f"min_threads ({self.min_threads}) is above threads ({self.threads}). "
                "Lower the first or raise the second."
            )
        for name in "tls_key", "tls_client_ca", "tls_ciphers":
            if self.tls_cert is None and getattr(self, name):
                flag = f"--{name.replace('_', '-')}"
                raise SettingError(f"{flag} needs --tls-cert, or nothing would be encrypted.")
        self._check_forward()
        self._check_etcd()

    def _check_forward(self) -> None:
        if self.forward and self.store:
            raise SettingError(
                "--forward and --store cannot be used together: forwarding follows the ids of "
                "readings.db. To have both, give the database to --forward too."
            )
        names = [str(each) for each in self.forward or ()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise SettingError(
                f"--forward names {twice} twice. A target is known by its URL without "
                "credentials, so remove one, or make them differ in something else."
            )

    def _check_etcd(self) -> None:
        schemes = {url.partition(":")[0] for url in self.etcd or ()}
        if len(schemes) > 1:
            raise SettingError("--etcd mixes http and https. Begin every URL with the same one.")
        https = "https" in schemes, "--etcd with https:// URLs"
        needs = {
            "etcd_ca": [https],
            "etcd_cert": [https],
            "etcd_key": [(bool(self.etcd_cert), "--etcd-cert")],
            "etcd_user": [
                (bool(self.etcd), "--etcd"),
                (bool(self.etcd_password_file), "--etcd-password-file"),
            ],
            "etcd_password_file": [(bool(self.etcd_user), "--etcd-user")],
        }
        for name, conditions in needs.items():
            for is_met, needed in conditions:
                if getattr(self, name) is not None and not is_met:
                    flag = f"--{name.replace('_', '-')}"
                    raise SettingError(f"{flag} needs {needed}, or it would do nothing.")

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these changes, or raise SettingError for a bad name or value."""
        for name in changes:
            if name not in DECLARATIONS:
                raise SettingError(f"{name} is not a setting.{did_you_mean(name, DECLARATIONS)}")
        return replace(self, **changes)


DECLARATIONS: Mapping[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Settings)
}
CHANGEABLE = tuple(name for name, each in DECLARATIONS.items() if each.is_changeable)


def own_name(settings: Settings) -> str:
    return settings.node_name or socket.gethostname()


class ChangeableSettings(TypedDict, total=False):
    """The settings as keywords, with their text forms. A test keeps them in step with Settings."""

    paradigm: type[Paradigm] | str
    threads: int | str | None
    min_threads: int | str
    objects_per_thread: int | str
    strategy: type[Strategy] | str
    max_wait: float | str
    ageing: float | str


class AllSettings(ChangeableSettings, total=False):
    host: str
    port: int | str
    listen: Sequence[ListenSpec | str] | None
    data_dir: Path | str | None
    store: ServiceUrl | str | None
    forward: Sequence[ServiceUrl | str] | None
    keep: str | None
    admin_port: int | str | None
    admin_host: str
    health_port: int | str | None
    health_host: str | None
    job_threads: int | str
    buckets: int | str
    backlog: int | str
    max_buffered: int | str
    device_backlog: int | str
    max_tasks: int | str
    max_failed: int | str
    forget_after: float | str
    max_offline_devices: int | str
    max_devices: int | str
    max_known_devices: int | str
    silent_after: float | str
    login_timeout: float | str
    frame_timeout: float | str
    write_timeout: float | str
    idle_timeout: float | str
    keepalive_idle: float | str
    keepalive_interval: float | str
    keepalive_probes: int | str
    max_connections: int | str | None
    slow_handler: float | str
    log_format: str
    log_level: str
    drain_timeout: float | str
    tls_cert: Path | str | None
    tls_key: Path | str | None
    tls_client_ca: Path | str | None
    tls_ciphers: str | None
    proxy_from: Sequence[IPv4Network | IPv6Network | str] | None
    device_secret_file: Path | str | None
    allow_devices: Path | str | None
    allow_anonymous: bool | str
    processes: int | str | None
    etcd: Sequence[str] | None
    etcd_prefix: str
    etcd_ca: Path | str | None
    etcd_cert: Path | str | None
    etcd_key: Path | str | None
    etcd_user: str | None
    etcd_password_file: Path | str | None
    node_name: str | None
    node_host: str
    node_port: int | str
    node_advertise: str | None
    node_tls_cert: Path | str | None
    node_tls_key: Path | str | None
    node_tls_ca: Path | str | None
    lease: float | str
