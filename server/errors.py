"""Errors that whoever starts the server can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class StartupError(Exception):
    """The message names the cause and the fix, so the command shows it without a traceback."""


class SettingError(StartupError, ValueError):
    """A setting does not exist, or cannot have the value it was given."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known name nearest to `typed`, or "" if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(typed.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""
