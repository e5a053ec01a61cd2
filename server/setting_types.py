"""The settings as keywords, for type checkers, which cannot read them off a dataclass.

Unlike the fields of Settings, these also admit the text forms. A test keeps the two in step.
"""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import TypedDict

from bucketwheel.paradigms import Paradigm
from bucketwheel.paradigms.strategies import Strategy


class ChangeableSettings(TypedDict, total=False):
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
    data_dir: Path | str | None
    admin_port: int | str | None
    admin_host: str
    job_threads: int | str
    buckets: int | str
    backlog: int | str
    max_buffered: int | str
    device_backlog: int | str
    forget_after: float | str
    max_offline_devices: int | str
    max_devices: int | str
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
