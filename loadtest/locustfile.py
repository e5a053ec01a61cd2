"""Load for the collector: each user is a device that sends about one reading a second.

locust -f loadtest/locustfile.py --host tcp://127.0.0.1:7450 --web-host 127.0.0.1
"""

import random
import ssl
import sys
from argparse import ArgumentParser
from typing import Any

from locust import events, task
from locust.env import Environment

from bucketwheel.clients import Commands, read_secret
from bucketwheel.loadtest.users import DeviceUser


class Thermometer(DeviceUser):
    host = "tcp://127.0.0.1:7450"
    commands = Commands.collector(lambda text: None)

    def wait_time(self) -> float:
        return random.expovariate(1.0)

    @task
    def report(self) -> None:
        self.request(b"temperature=%.1f" % random.gauss(20, 3), name="reading", expect=b"OK")


def add_flags(parser: ArgumentParser) -> None:
    # Not on the web page, whose visitors could otherwise name any file.
    hidden: dict[str, Any] = {"metavar": "FILE", "include_in_web_ui": False}
    parser.add_argument("--tls-ca", help="Use TLS, and trust these authorities", **hidden)
    parser.add_argument("--device-secret-file", help="The collector's secret", **hidden)


def apply_flags(environment: Environment, **_: object) -> None:
    flags: Any = environment.parsed_options
    try:  # locust would only log an error, and go on without TLS.
        if flags.tls_ca:
            Thermometer.tls = ssl.create_default_context(cafile=flags.tls_ca)
        if flags.device_secret_file:
            Thermometer.secret = read_secret(flags.device_secret_file)
    except OSError as error:
        sys.exit(f"--tls-ca must be a readable PEM file of certificates: {error.strerror}")
    except ValueError as error:
        sys.exit(str(error))


events.init_command_line_parser.add_listener(add_flags)  # type: ignore[no-untyped-call]
events.init.add_listener(apply_flags)  # type: ignore[no-untyped-call]
