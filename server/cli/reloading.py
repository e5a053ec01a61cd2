"""serve --reload: run the server as a child process, and restart it when its code changes.

watchfiles.run_process would send a second SIGINT after a Ctrl-C, which abandons the drain. Here the
child has a session of its own, and gets each signal once, through this process.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from watchfiles import Change, PythonFilter, watch

from bucketwheel.clients.text import printable
from bucketwheel.server.cli.sources import given_settings
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import end_with_parent, on_stop_signals
from bucketwheel.server.process.loading import is_built_in, source_folder
from bucketwheel.server.process.log_formats import notice
from bucketwheel.server.settings import Settings

POLL_MILLISECONDS = 100


class Reloader:
    def __init__(self, app: str | None, config: Path | None, settings: Settings) -> None:
        """`app` is the command's argument. Without one, the config file may name the app."""
        self._app = app
        self._settings = settings
        self._config = config and config.resolve()
        self._is_python = PythonFilter()
        self._server: subprocess.Popen[bytes] | None = None
        self._is_restarting = False
        self._stop_requests = 0

    def run(self) -> int:
        """Returns the exit status, after a signal."""
        on_stop_signals(self._on_signal)
        try:
            while not self._stop_requests:
                self._restart_on_changes()
        except OSError as error:
            self._on_signal(self._stop_requests + 1)
            raise StartupError(f"Cannot watch for changes: {error}.") from None
        finally:
            status = 1 if self._server is None else self._server.wait()
        return 1 if status else 0

    def _restart_on_changes(self) -> None:
        """Returns after a signal, or when other folders must be watched."""
        # The server starts only once the watch has, so that no change is missed.
        is_outdated, folders = True, self._folders()
        for changes in watch(
            *folders,
            watch_filter=None,
            rust_timeout=POLL_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            if changed := self._first_that_matters(changes):
                self._say(f"{printable(changed)} has changed, so the server restarts.")
                is_outdated = True
            if is_outdated:
                self._stop_server()
            if self._stop_requests or (is_outdated and self._folders() != folders):
                return
            if is_outdated:
                self._start_server()
                is_outdated = False
            elif self._server is not None and self._server.poll() is not None:
                self._server = None
                self._say("The server has exited. It starts again when a file changes.")

    def _folders(self) -> set[Path]:
        """The current one, the config file's and the apps'."""
        given = {}
        with suppress(StartupError):  # The server will say what is wrong with the file.
            given = given_settings({}, self._config)
        specs = (*(self._settings.listen or ()), *given.get("listen", ()))
        apps = [self._app or given.get("app"), *(x.app for x in specs if not is_built_in(x.app))]
        folders = [self._config and self._config.parent, *map(source_folder, filter(None, apps))]
        here = Path.cwd()
        return {
            here,
            *(each for each in folders if each and each.is_dir() and here not in each.parents),
        }

    def _say(self, text: str) -> None:
        print(notice(text, self._settings), file=sys.stderr)

    def _first_that_matters(self, changes: Iterable[tuple[Change, str]]) -> str | None:
        for change, path in changes:
            if self._is_python(change, path) or Path(path) == self._config:
                return os.path.relpath(path)
        return None

    def _start_server(self) -> None:
        arguments = [each for each in sys.orig_argv[1:] if each.partition("=")[0] != "--reload"]
        self._server = subprocess.Popen(
            [sys.executable, *arguments],
            # Cached bytecode would hide an edit that keeps a file's size, within the same second.
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
            start_new_session=True,
            preexec_fn=partial(end_with_parent, os.getpid(), signal.SIGTERM),
        )
        self._is_restarting = False
        if self._stop_requests:  # It came while the process was being made.
            self._server.terminate()

    def _stop_server(self) -> None:
        if self._server is not None and not self._stop_requests:
            self._is_restarting = True
            self._server.terminate()
            self._server.wait()

    def _on_signal(self, count: int) -> None:
        """The first signal begins a drain, unless a restart has. The second abandons it."""
        self._stop_requests = count
        if self._server is not None and (self._stop_requests > 1 or not self._is_restarting):
            self._server.terminate()
