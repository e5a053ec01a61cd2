"""The kinds of value that a setting can hold.

A kind parses text, as a flag or a variable gives it, and also the matching TOML or Python value.
Parsing a parsed value changes nothing. A bad value raises ValueError.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from bucketwheel.clients.units import (
    BYTES_IN,
    MINUTES_OR_MONTHS,
    SECONDS_IN,
    SECONDS_IN_AGE,
    Units,
    quantity,
)
from bucketwheel.server.errors import SettingError
from bucketwheel.server.urls import ServiceUrl

Networks = tuple[IPv4Network | IPv6Network, ...]
Transport = Literal["tcp", "udp", "tls"]

SWITCH_WORDS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
LISTEN_KEYS = "app", "host", "port", "transport"
LISTEN_FORM = r"(?P<app>.+)=(?:(?P<host>\[.+]|[^:]+):)?(?P<port>\d+)(?:/(?P<transport>\w+))?"
LARGEST_COUNT = 2**31 - 1  # Counts reach C as int.
LARGEST_SIZE = 2**62
LONGEST_SECONDS = 10 * 365 * 86400  # Far below what overflows a lock's time-out.


@dataclass(frozen=True)
class Kind:
    placeholder: str  # Stands for the value in --help.
    expected: str  # Finishes the sentence "The setting must be ...".
    parse: Callable[[Any], object]
    show: Callable[[Any], str] = str
    flag_type: object = str  # bool for a flag without a value; list[str] for one that may repeat.
    is_secret: bool = False  # A refused value is then not shown, since it may hold a password.


@dataclass(frozen=True)
class ListenSpec:
    """One --listen, or one [[listen]] table."""

    app: str
    host: str | None
    port: int
    transport: Transport
    options: Mapping[str, Any] = field(
        default_factory=dict, hash=False, repr=False
    )  # A protocol's.


def whole_number(least: int, most: int = LARGEST_COUNT) -> Kind:
    def parse(value: object) -> int:
        return _whole(_quantity(value, {}), least, most)

    return Kind("N", f"a whole number from {least} to {most:,}", parse)


def size(least: int) -> Kind:
    def parse(value: object) -> int:
        return _whole(_quantity(value, BYTES_IN), least, LARGEST_SIZE)

    expected = f"a size such as 256MiB, or a whole number of bytes, at least {_show_size(least)}"
    return Kind("SIZE", expected, parse, _show_size)


def whole_seconds(least: int, most: int) -> Kind:
    def parse(value: object) -> int:
        return _whole(_quantity(value, SECONDS_IN), least, most)

    expected = f"a time such as 30s or 2m, in whole seconds from {least} to {most:,}"
    return Kind("TIME", expected, parse, _show_seconds)


def one_of(*names: str) -> Kind:
    def parse(value: object) -> str:
        if (name := _text(value).lower()) not in names:
            raise ValueError(value)
        return name

    return Kind("NAME", f"{', '.join(names[:-1])} or {names[-1]}", parse)


def _quantity(value: object, units: Units) -> Fraction:
    """Read a number that is not negative, scaled by its unit if it has one."""
    number = quantity(str(value) if isinstance(value, int | float) else _text(value), units)
    if not 0 <= number <= LARGEST_SIZE:
        raise ValueError(value)
    return number


def _whole(number: Fraction, least: int, most: int) -> int:
    if number.denominator != 1 or not least <= number <= most:
        raise ValueError(number)
    return int(number)


def _seconds(value: object, units: Units = SECONDS_IN) -> float:
    seconds = _quantity(value, units)
    if seconds > LONGEST_SECONDS:
        raise ValueError(value)
    return float(seconds)


class _ParsedLifetime(float):
    """Seconds that were given with their unit, unlike `keep = 400.0` in a config file."""


def _lifetime(value: object) -> float:
    if isinstance(value, _ParsedLifetime):
        return value
    # 0 may be meant as "no limit", "400" as days and "6m" as months. Each would delete nearly all.
    units = {unit: seconds for unit, seconds in SECONDS_IN_AGE.items() if unit != "m"}
    if not _text(value)[-1].isalpha() or (seconds := _seconds(value, units)) < 1:
        raise ValueError(value)
    return _ParsedLifetime(seconds)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(value)
    return value.strip()


def _path(value: object) -> Path:
    return Path(value) if isinstance(value, Path) else Path(os.path.expanduser(_text(value)))


def _address(value: object) -> str:
    return _text(_text(value).removeprefix("[").removesuffix("]"))  # IPv6, as a URL has it.


def _networks(value: object) -> Networks:
    items = value if isinstance(value, list | tuple) else [value]
    texts = [str(each) if isinstance(each, IPv4Network | IPv6Network) else each for each in items]
    # Strict, since 10.0.0.5/8 may be a slip that would trust millions of hosts.
    return tuple(
        ip_network(each) for text in texts for each in _text(text).replace(",", " ").split()
    )


def _urls(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    texts = [each for text in items for each in _text(text).replace(",", " ").split()]
    if any("@" in text for text in texts):  # Accepted URLs are logged.
        raise ValueError(value)
    urls = [urlsplit(text if "://" in text else f"http://{text}") for text in texts]
    if not urls or not all(
        url.scheme in ("http", "https")
        and url.hostname
        and url.port
        and not (url.path.strip("/") or url.query)
        for url in urls
    ):
        raise ValueError(value)
    return tuple(dict.fromkeys(f"{url.scheme}://{url.netloc}" for url in urls))


def _postgresql_url(value: object) -> ServiceUrl:
    url = value if isinstance(value, ServiceUrl) else ServiceUrl(_text(value))
    if url.scheme not in ("postgresql", "postgres"):
        raise ValueError(url)
    return url


def _targets(value: object) -> tuple[ServiceUrl | str, ...]:
    """Spaces part them in one text, and not commas, which a URL may have."""
    items = value if isinstance(value, list | tuple) else _text(value).split()
    return tuple(dict.fromkeys(map(parse_target, items)))


def parse_target(value: object) -> ServiceUrl | str:
    if not isinstance(value, ServiceUrl):
        module, _, function = (text := _text(value)).partition(":")
        if all(part.isidentifier() for part in [*module.split("."), function]):
            return text
        value = ServiceUrl(text)
    if value.scheme not in ("postgresql", "postgres", "mqtt", "mqtts", "kafka", "http", "https"):
        raise ValueError(value)
    return value


def _listen_specs(value: object) -> tuple[ListenSpec, ...]:
    items = _text(value).split() if isinstance(value, str) else value
    return tuple(map(_listen_spec, items if isinstance(items, list | tuple) else [items]))


def _listen_spec(value: object) -> ListenSpec:
    if isinstance(value, ListenSpec):
        return value
    if isinstance(value, dict):
        return _listen_table({key.lower().replace("-", "_"): each for key, each in value.items()})
    if not (parts := re.fullmatch(LISTEN_FORM, _text(value))):
        raise ValueError(value)
    return _listen_spec_of(parts.groupdict())


def _listen_table(table: dict[str, Any]) -> ListenSpec:
    """Its error leaves out the options, since one may be a password."""
    shown = {key: table[key] for key in LISTEN_KEYS if key in table}
    try:
        return _listen_spec_of(table)
    except ValueError:
        raise SettingError(
            'A [[listen]] table needs an app and a port, as in app = "gt06" and port = 5023, and '
            f'may have a host and a transport ("tcp", "udp" or "tls"). This one has {shown}.'
        ) from None


def _listen_spec_of(table: dict[str, Any]) -> ListenSpec:
    app, host, port, given = (table.pop(key, None) for key in LISTEN_KEYS)
    transport: Any = _text("tcp" if given is None else given).lower()
    if transport not in get_args(Transport):
        raise ValueError(transport)
    number = _whole(_quantity(port, {}), 0, 65535)
    return ListenSpec(
        _text(app), None if host is None else _address(host), number, transport, table
    )


def _word(value: object) -> str:
    word = str(value) if type(value) is int else _text(value)
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", word, re.ASCII):
        raise ValueError(value)
    return word


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in SWITCH_WORDS:
        raise ValueError(value)
    return SWITCH_WORDS[word]


def _name_or_class(value: object) -> str | type:
    return value if isinstance(value, type) else _text(value)


def _show_size(count: int) -> str:
    unit = next(unit for unit in ("GiB", "MiB", "KiB", "B") if count % BYTES_IN[unit] == 0)
    return f"{count // BYTES_IN[unit]}{unit}"


def _show_seconds(seconds: float) -> str:
    return f"{seconds / 3600:g}h" if seconds and seconds % 3600 == 0 else f"{seconds:g}s"


ADDRESS = Kind("ADDRESS", "a host name or an IP address", _address)
CIPHERS = Kind("LIST", "an OpenSSL cipher list, such as ECDHE+AESGCM:ECDHE+AESCCM", _text)
COUNT = whole_number(1)
DURATION = Kind(
    "TIME", "a time such as 30, 30s, 20ms or 1h, up to ten years", _seconds, _show_seconds
)
LIFETIME = Kind(
    "TIME",
    "a time with its unit, such as 400d, 12h, 8w or 2y, from 1s up to ten years "
    f"(m is ambiguous: write {MINUTES_OR_MONTHS})",
    _lifetime,
)
LISTEN_SPECS = Kind(
    "APP=PORT",
    "APP=[HOST:]PORT[/udp|/tls], such as teltonika=5027/udp",
    _listen_specs,
    flag_type=list[str],
)
NUMBER = Kind("NUMBER", "a number, 0 or more", lambda value: float(_quantity(value, {})))
NAME_OR_CLASS = Kind("NAME", "a name, or module:Class", _name_or_class)
NETWORKS = Kind(
    "CIDR",
    "addresses or networks, such as 10.0.0.5 or 10.0.0.0/24 (with no host bits set)",
    _networks,
    flag_type=list[str],
)
PATH = Kind("PATH", "a path", _path)
POSTGRESQL_URL = Kind(
    "URL",
    "a URL such as postgresql://USER@HOST/DATABASE?password_file=PATH, with one password at most, "
    "and with any / ? # & or @ in a password or an option percent-encoded",
    _postgresql_url,
    is_secret=True,
)
SWITCH = Kind("", "true or false", _switch, flag_type=bool)
TARGETS = Kind(
    "URL",
    "module:function, or a URL that begins with postgresql://, mqtt[s]://, kafka:// or http[s]://, "
    "with one password at most, and with any / ? # or @ in a password or an option percent-encoded",
    _targets,
    flag_type=list[str],
    is_secret=True,
)
TEXT = Kind("NAME", "a name", _text)
URLS = Kind(
    "URL,URL,...",
    "URLs such as http://10.0.0.5:2379, with commas between them "
    "(a login goes in --etcd-user and --etcd-password-file)",
    _urls,
)
WORD = Kind("NAME", "up to 100 letters, digits, dots, dashes and underscores", _word)
