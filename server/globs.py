"""Choosing devices by an id or a glob, in the same way wherever users give one."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import lru_cache

WILDCARD = re.compile(r"[*?[]")


@lru_cache(64)
def id_matcher(glob: str) -> Callable[[str], bool]:
    """An id always matches itself, even if it has a wildcard."""
    match = re.compile(translate(glob)).match
    return lambda id: id == glob or match(id) is not None


def literal_prefix(glob: str) -> str:
    """What every id that matches begins with. It is the whole of a glob with no wildcard."""
    return WILDCARD.split(glob, maxsplit=1)[0]
