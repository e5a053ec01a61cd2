"""How the serve command writes its log. No record, from any logger, can pass for two."""

import json
import logging
import os
from contextlib import suppress
from datetime import UTC, datetime

from bucketwheel.server.logs import printable, printable_traceback
from bucketwheel.server.settings import Settings

STOPPING = "Stopping once what has arrived is handled. A second signal stops at once."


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


def log_to_stderr(settings: Settings, worker: str | None = None) -> None:
    """If the user's module has set up logging, that stands, but for a setting that was changed."""
    as_json = settings.log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(worker) if as_json else TextFormatter(worker))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=as_json)
    logging.captureWarnings(as_json)
    if settings.log_level != "info":
        logging.root.setLevel(settings.log_level.upper())


def notice(text: str, settings: Settings) -> str:
    """What the command itself says, at any level, in a form that fits among the records."""
    if settings.log_format != "json":
        return text
    fields = {"name": "bucketwheel", "levelname": "INFO", "msg": text.partition("\n")[0]}
    return JsonFormatter().format(logging.makeLogRecord(fields))


def say(text: str, settings: Settings) -> None:
    """Safe in a signal handler, as print is not. The same Ctrl-C may have ended a `| tee`."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"{notice(text, settings)}\n"))
