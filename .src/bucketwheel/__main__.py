"""The bucketwheel command. Each subcommand's code is imported only when it is chosen."""

import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError

COMMANDS = {
    "bucketwheel.server.cli.serve:serve": "Run your app, or the collector.",
    "bucketwheel.server.cli.readings:readings": "Show what the collector has stored.",
    "bucketwheel.server.cli.status:status": "Show how a running server is doing.",
    "bucketwheel.server.cli.top:top": "Watch a running server.",
    "bucketwheel.server.cli.cluster:cluster": "List the nodes of a cluster.",
    "bucketwheel.server.cli.devices:devices": "List a running server's devices.",
    "bucketwheel.server.cli.devices:disconnect": "Close a device's connections.",
    "bucketwheel.server.cli.devices:send": "Send a device a command.",
    "bucketwheel.server.cli.job:job": "Submit jobs to a running server, watch them and steer them.",
    "bucketwheel.server.cli.change:set": "Change a running server's paradigm, strategy or threads.",
    "bucketwheel.server.cli.readings:token": "Print a device's token for the collector.",
    "bucketwheel.clients.cli:simulate": "Load a server with a fleet of simulated devices.",
    "bucketwheel.loadtest.plan.command:plan": "Predict waits, drops and the threads you need.",
    "bucketwheel.loadtest.compare.cli:compare": "Find the best paradigm for your app.",
}


def main() -> None:
    app = App(
        name="bucketwheel",
        help="A TCP server for fleets of devices.",
        version=lambda: version("bucketwheel"),
    )
    for path, summary in COMMANDS.items():
        app.command(path, help=summary)
    app.command(
        "bucketwheel.loadtest.locust_command:locust",
        help="Load a server with locust. Takes locust's own flags.",
        help_flags=[],  # locust answers these too.
        version_flags=[],
    )
    try:
        app(print_error=False, exit_on_error=False)
    except CycloptsError as error:
        from bucketwheel.server.errors import without_password

        said = " ".join(map(without_password, str(error).split(" ")))
        print(f"bucketwheel: {said}\nAdd --help to see what is accepted.", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
