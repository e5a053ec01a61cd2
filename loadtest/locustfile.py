"""What `bucketwheel locust` runs: of ten users, eight are steady, one bursts and one reconnects.

They suit the collector, and any app that answers `HELLO <id>` and each later line with OK. With
--protocol they speak a built-in protocol. Add a class's name to the command to run only that kind.
"""

import ssl
import sys
from argparse import ArgumentParser
from typing import Any

from locust import events
from locust.env import Environment

from bucketwheel.clients import Commands, read_secret
from bucketwheel.clients.protocols import DEVICES
from bucketwheel.loadtest.patterns import BurstUser, SteadyUser, StormUser
from bucketwheel.loadtest.users import LOCAL_SERVER, DeviceUser

ACKNOWLEDGE = Commands.collector(lambda text: None)


class Steady(SteadyUser):
    host = LOCAL_SERVER
    expect = b"OK"
    commands = ACKNOWLEDGE
    weight = 8


class Bursts(BurstUser):
    host = LOCAL_SERVER
    expect = b"OK"
    commands = ACKNOWLEDGE


class Storm(StormUser):
    host = LOCAL_SERVER
    expect = b"OK"


def add_flags(parser: ArgumentParser) -> None:
    # Not on the web page, whose visitors could otherwise name any file.
    hidden: dict[str, Any] = {"metavar": "FILE", "include_in_web_ui": False}
    parser.add_argument("--tls-ca", help="Use TLS, and trust these authorities", **hidden)
    parser.add_argument("--device-secret-file", help="The collector's secret", **hidden)
    parser.add_argument(  # Not on the page either: it is read once, at the start.
        "--protocol", choices=DEVICES, help="Speak a built-in protocol", include_in_web_ui=False
    )


def apply_flags(environment: Environment, **_: object) -> None:
    flags: Any = environment.parsed_options
    DeviceUser.protocol = flags.protocol
    try:  # locust would only log an error, and go on without TLS.
        if flags.tls_ca:
            DeviceUser.tls = ssl.create_default_context(cafile=flags.tls_ca)
        if flags.device_secret_file:
            DeviceUser.secret = read_secret(flags.device_secret_file)
    except OSError as error:
        sys.exit(f"--tls-ca must be a readable PEM file of certificates: {error.strerror}")
    except ValueError as error:
        sys.exit(str(error))


events.init_command_line_parser.add_listener(add_flags)  # type: ignore[no-untyped-call]
events.init.add_listener(apply_flags)  # type: ignore[no-untyped-call]
