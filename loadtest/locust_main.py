"""locust, with our defaults. `bucketwheel locust` runs this module, which imports locust.

They are only defaults: a flag, a LOCUST_ variable, a config file or a user class's `host` wins.
"""

import os
from argparse import ArgumentParser
from pathlib import Path

import locust.main
from locust import User, events
from locust.argument_parser import get_empty_argument_parser

from bucketwheel.loadtest.users import LOCAL_SERVER

LOCUSTFILE = Path(__file__).with_name("locustfile.py")


def listen_on_loopback(parser: ArgumentParser) -> None:
    """locust's own default offers the page and the master's port to the whole network."""
    parser.set_defaults(web_host="127.0.0.1", master_bind_host="127.0.0.1")


def names_a_locustfile() -> bool:
    """locust reads -f before it fires any event, so no listener can change that default."""
    parser = get_empty_argument_parser(add_help=False)
    parser.set_defaults(locustfile=None)
    flags, _ = parser.parse_known_args()
    return flags.locustfile is not None


def main() -> None:
    if not names_a_locustfile():
        os.environ["LOCUST_LOCUSTFILE"] = str(LOCUSTFILE)
    User.host = LOCAL_SERVER
    events.init_command_line_parser.add_listener(listen_on_loopback)  # type: ignore[no-untyped-call]
    locust.main.main()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
