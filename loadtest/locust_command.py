"""`bucketwheel locust`: replace this process with locust, which gets every flag as it was typed.

locust patches the process that imports it, and must do so before ssl or threading is in use. So it
starts in a new interpreter, which also gives it the terminal, the signals and the exit status.
"""

import os
import sys
from typing import Annotated, NoReturn

from cyclopts import Parameter

from bucketwheel.server.extras import MissingExtra, require


def locust(*flags: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> NoReturn:
    try:
        require("locust", "this command")
    except MissingExtra as error:
        print(f"bucketwheel locust: {error}", file=sys.stderr)
        sys.exit(2)
    # With -P, a file in the user's folder that is named like a library is not imported for it.
    command = [sys.executable, "-P", "-m", "bucketwheel.loadtest.locust_main", *flags]
    os.execv(sys.executable, command)
