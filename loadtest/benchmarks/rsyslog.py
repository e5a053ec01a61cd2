"""Find rsyslogd, whether it is installed or .ci/install-server has unpacked it."""

import os
import shutil
from pathlib import Path

MISSING = "rsyslog or one of its plugins is not installed"
INSTALL = ".ci/install-server rsyslog,rsyslog-relp,rsyslog-openssl,rsyslog-pgsql rsyslogd"


def rsyslogd(*plugins: str) -> list[str] | None:
    """The command that runs it in the foreground, less `-f FILE`. None if a part is missing."""
    found = shutil.which("rsyslogd", path=f"build/rsyslogd/bin:{os.environ['PATH']}:/usr/sbin")
    if found is None:
        return None
    program = Path(found).absolute()
    unpacked = program.parents[1] / "unpacked"
    root = unpacked if unpacked.exists() else Path("/")
    for folder in *root.glob("usr/lib/*/rsyslog"), *root.glob("usr/lib*/rsyslog"):
        if all((folder / f"{plugin}.so").exists() for plugin in plugins):
            return [str(program), "-n", "-iNONE", f"-M{folder}"]
    return None
