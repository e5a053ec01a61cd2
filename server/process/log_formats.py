"""How the serve command writes its log. No record, from any logger, can pass for two."""

import json
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

from bucketwheel.clients.text import printable
from bucketwheel.server.log_queue import queue_handler, queued_stream
from bucketwheel.server.logs import printable_traceback
from bucketwheel.server.settings import Settings

STOPPING = "Stopping once the connections are drained. A second signal stops at once."

_stderr: TextIO | None = None  # The queued stream, even if the app has replaced sys.stderr since.


class _Formatter(logging.Formatter):
    def __init__(self, worker: str | None = None) -> None:
        super().__init__()
        self._worker = worker


class TextFormatter(_Formatter):
    """One line for each record, then any traceback or stack, indented."""

    def format(self, record: logging.LogRecord) -> str:
        whose = "" if self._worker is None else f"[{self._worker}] "
        lines = [f"{self.formatTime(record)} {record.levelname} {whose}{record.getMessage()}"]
        if record.exc_info and record.exc_info[1]:
            lines += printable_traceback(record.exc_info[1]).split("\n")
        if record.stack_info:
            lines += [f"  {line}" for line in record.stack_info.split("\n")]
        return "\n".join(map(printable, lines))


class JsonFormatter(_Formatter):
    """One object for each record, on one line, in ASCII."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": printable(record.getMessage()),
        }
        if self._worker is not None:
            entry["worker"] = self._worker
        if record.exc_info and record.exc_info[1]:
            entry["traceback"] = printable_traceback(record.exc_info[1])
        if record.stack_info:
            entry["stack"] = record.stack_info
        return json.dumps(entry)


def queue_stderr(settings: Settings, worker: str | None = None) -> None:
    """From now on, nothing that is written to sys.stderr waits for its reader.

    Call it before the app is imported, since a handler keeps the stream that it was made with.
    """
    global _stderr
    if sys.stderr is not None:  # None if the process was started with it closed.
        sys.stderr = _stderr = queued_stream(sys.stderr, _formatter(settings, worker))


def log_to_stderr(settings: Settings, worker: str | None = None) -> None:
    """If the user's module has set up logging, that stands, but for a setting that was changed."""
    as_json = settings.log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter(settings, worker))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=as_json)
    logging.captureWarnings(as_json)
    if settings.log_level != "info":
        logging.root.setLevel(settings.log_level.upper())
    queue_root_handlers()


def queue_root_handlers() -> None:
    for handler in logging.root.handlers:
        queue_handler(handler)


def _formatter(settings: Settings, worker: str | None) -> logging.Formatter:
    return JsonFormatter(worker) if settings.log_format == "json" else TextFormatter(worker)


def notice(text: str, settings: Settings) -> str:
    """What the command itself says, at any level, in a form that fits among the records."""
    if settings.log_format != "json":
        return text
    fields = {"name": "bucketwheel", "levelname": "INFO", "msg": text.partition("\n")[0]}
    return JsonFormatter().format(logging.makeLogRecord(fields))


def say(text: str, settings: Settings) -> None:
    """After queue_stderr(), it never waits, and is safe in a signal handler."""
    if _stderr is not None:
        with suppress(ValueError):  # The app has closed it.
            _stderr.write(f"{notice(text, settings)}\n")
