"""Load for the collector: of ten users, eight are steady, one bursts and one reconnects.

locust -f loadtest/locustfile.py --host tcp://127.0.0.1:7450 --web-host 127.0.0.1

Add a class's name to run only that kind.
"""

import ssl
import sys
from argparse import ArgumentParser
from typing import Any

from locust import events
from locust.env import Environment

from bucketwheel.clients import read_secret
from bucketwheel.loadtest.patterns import BurstUser, SteadyUser, StormUser
from bucketwheel.loadtest.users import DeviceUser

COLLECTOR = "tcp://127.0.0.1:7450"


class Steady(SteadyUser):
    host = COLLECTOR
    expect = b"OK"
    weight = 8


class Bursts(BurstUser):
    host = COLLECTOR
    expect = b"OK"


class Storm(StormUser):
    host = COLLECTOR
    expect = b"OK"


def add_flags(parser: ArgumentParser) -> None:
    # Not on the web page, whose visitors could otherwise name any file.
    hidden: dict[str, Any] = {"metavar": "FILE", "include_in_web_ui": False}
    parser.add_argument("--tls-ca", help="Use TLS, and trust these authorities", **hidden)
    parser.add_argument("--device-secret-file", help="The collector's secret", **hidden)


def apply_flags(environment: Environment, **_: object) -> None:
    flags: Any = environment.parsed_options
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
