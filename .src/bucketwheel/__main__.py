"""The bucketwheel command. Each subcommand's code is imported only when it is chosen."""

import sys
from typing import Literal

from cyclopts import App, CycloptsError

# Where each command is, what it does, and an example of its arguments.
COMMANDS = [
    ("server.cli.serve:serve", "Run your app, or the collector.", "app.py --paradigm thread-pool"),
    ("server.cli.readings:readings", "Show the stored readings.", "'meter-*' --since 2h --csv"),
    ("server.cli.backup:backup", "Copy the data folder while it serves.", "fleet.tar"),
    ("server.cli.status:status", "Show how a running server is doing.", "--json"),
    ("server.cli.top:top", "Watch a running server.", "--interval 500ms"),
    ("server.cli.trace:trace", "Record which thread runs each device's turns.", "--seconds 2 --html trace.html"),
    ("server.cli.console:console", "Serve a web page that watches and steers a server.", "--port 8080"),
    ("server.cli.status:cluster", "List the nodes of a cluster.", "--etcd http://127.0.0.1:2379"),
    ("server.cli.devices:devices", "List a running server's devices.", "'meter-*' --silent-for 2h"),
    ("server.cli.devices:forget", "Remove a device from the known devices.", "meter-1"),
    ("server.cli.devices:disconnect", "Close a device's connections.", "meter-1"),
    ("server.cli.devices:send", "Send a device a command.", "meter-1 STATUS --wait --timeout 1m"),
    ("server.cli.tap:tap", "Watch the bytes that devices send and are sent.", "'meter-*' -o meters.tap"),
    ("server.cli.replay:replay", "Play a capture to a server, and compare the replies.", "meters.tap --port 7450"),
    ("server.cli.status:set", "Change a running server's paradigm, strategy or threads.", "--paradigm thread-per-object --threads 200"),
    ("server.cli.readings:token", "Print a device's token for the collector.", "meter-1 --device-secret-file secret.txt"),
    ("clients.cli:simulate", "Load a server with a fleet of simulated devices.", "--devices 1000 --seconds 1m"),
    ("loadtest.plan.command:plan", "Predict waits, drops and the threads you need.", "--arrival-rate 500 --service-time 20ms --target-p99 50ms"),
    ("loadtest.compare.cli:compare", "Find the best paradigm for your app.", "app.py --send 21.5"),
]


def installed_version() -> str:
    from importlib.metadata import version  # Slow to import, and few commands need it.

    return version("bucketwheel")


def command_line() -> App:
    app = App(
        name="bucketwheel",
        help="A TCP server for fleets of devices.",
        version=installed_version,
    )
    for path, summary, arguments in COMMANDS:
        example = f"Example: `bucketwheel {path.partition(':')[2]} {arguments}`"
        app.command(f"bucketwheel.{path}", help=summary, help_epilogue=example)
    app.command(
        "bucketwheel.server.cli.job:job",
        help="Submit jobs to a running server, watch them and steer them.",
    )
    app.command(
        "bucketwheel.server.cli.failed:failed",
        help="List the frames that failed, run them again, or drop them.",
    )
    app.command(
        "bucketwheel.server.cli.forward:forward",
        help="Show how far each target of --forward has got, and rewind, rename or drop one.",
    )
    app.command(
        "bucketwheel.loadtest.locust_command:locust",
        help="Load a server with locust. Takes locust's own flags.",
        help_flags=[],  # locust answers these too.
        version_flags=[],
    )

    @app.command(help_epilogue="Example: `source <(bucketwheel completion bash)`")
    def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
        """Print a script that makes your shell complete commands and flags."""
        print(app.generate_completion(shell=shell))

    return app


def main() -> None:
    try:
        command_line()(print_error=False, exit_on_error=False)
    except CycloptsError as error:
        from bucketwheel.server.errors import without_password

        said = " ".join(map(without_password, str(error).split(" ")))
        print(f"bucketwheel: {said}\nAdd --help to see what is accepted.", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
