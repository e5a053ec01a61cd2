"""The PROXY protocol's header, in which a load balancer names the real peer. No I/O.

    version 1   PROXY TCP4 192.0.2.7 10.0.0.1 40000 7450 CR LF         at most 107 bytes
    version 2   signature (12), command, family, length (2), addresses, extensions

No error quotes the input: what comes in place of a header may be a login, with its password.
"""

import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

AddressType = type[IPv4Address] | type[IPv6Address]

V1_START = b"PROXY "
V1_MAX_BYTES = 107
V1_FAMILIES: dict[str, AddressType] = {"TCP4": IPv4Address, "TCP6": IPv6Address}

V2_START = b"\r\n\r\n\0\r\nQUIT\n"
V2_FIXED = struct.Struct("!12xBBH")
V2_LOCAL, V2_PROXY = 0x20, 0x21
# Source and destination address, then source and destination port.
V2_FAMILIES: dict[int, tuple[AddressType, struct.Struct]] = {
    1: (IPv4Address, struct.Struct("!4s4xH2x")),
    2: (IPv6Address, struct.Struct("!16s16xH2x")),
}
V2_WITHOUT_IP = {0, 3}  # Unspecified, and a Unix socket.


class ProxyError(Exception):
    """The bytes are no PROXY header."""


@dataclass(frozen=True)
class ProxyHeader:
    size: int
    peer: tuple[str, int] | None = None
    is_local: bool = False  # The proxy speaks for itself, as in a health check.


def parse_header(data: bytes | bytearray) -> ProxyHeader | None:
    """Return the header that data starts with, or None if it is not all there yet."""
    if V1_START.startswith(data[: len(V1_START)]):
        return _parse_v1(data)
    if V2_START.startswith(data[: len(V2_START)]):
        return _parse_v2(data)
    raise ProxyError("it is inside --proxy-from, but sent no PROXY header")


def _parse_v1(data: bytes | bytearray) -> ProxyHeader | None:
    line, end, _ = data[:V1_MAX_BYTES].partition(b"\n")
    if not end:
        if len(data) >= V1_MAX_BYTES:
            raise ProxyError(f"the PROXY line is longer than {V1_MAX_BYTES} bytes")
        return None
    if not line.endswith(b"\r"):
        raise ProxyError("the PROXY line does not end with CRLF")
    size = len(line) + 1
    _, family, *fields = line[:-1].decode("ascii", "replace").split(" ")
    if family == "UNKNOWN":
        return ProxyHeader(size, is_local=True)
    try:
        source, destination, source_port, destination_port = fields
        V1_FAMILIES[family](destination)
        _port(destination_port)
        if "%" in source:  # ipaddress takes any text as a zone, and this ends up in logs.
            raise ValueError(source)
        return ProxyHeader(size, (_host(V1_FAMILIES[family](source)), _port(source_port)))
    except (KeyError, ValueError):
        raise ProxyError(
            "the PROXY line is not TCP4 or TCP6, two addresses and two ports"
        ) from None


def _parse_v2(data: bytes | bytearray) -> ProxyHeader | None:
    if len(data) < V2_FIXED.size:
        return None
    command, protocol, length = V2_FIXED.unpack_from(data)
    size, family = V2_FIXED.size + length, protocol >> 4
    if command not in (V2_LOCAL, V2_PROXY):
        raise ProxyError(f"the PROXY header has the unknown version or command {command:#04x}")
    if command == V2_LOCAL or family in V2_WITHOUT_IP:
        return ProxyHeader(size, is_local=command == V2_LOCAL) if len(data) >= size else None
    if family not in V2_FAMILIES:
        raise ProxyError(f"the PROXY header has the unknown address family {family}")
    address_type, layout = V2_FAMILIES[family]
    if length < layout.size:
        raise ProxyError("the PROXY header is too short for its addresses")
    if len(data) < size:
        return None
    source, port = layout.unpack_from(data, V2_FIXED.size)
    return ProxyHeader(size, (_host(address_type(source)), port))


def _host(address: IPv4Address | IPv6Address) -> str:
    return str(getattr(address, "ipv4_mapped", None) or address)


def _port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise ValueError(text)
    return int(text)
