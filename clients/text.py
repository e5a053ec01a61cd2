"""Text, times and counts as they are shown to people."""

import time
from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """Spell out, as Python escapes, whatever could move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in ("us", 1e6), ("ms", 1e3):
        if seconds * scale < 999.5:
            return f"{round(seconds * scale, 2):.3g} {unit}"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def rate(per_second: float) -> str:
    return f"{per_second:.1f}" if 0 < per_second < 10 else f"{per_second:,.0f}"


def threads(status: Mapping[str, Any]) -> str:
    limits = [each["threads"] for each in status.get("workers", [status])]  # Each sizes itself.
    text = "{threads_busy:,} busy, {threads_alive:,} alive".format_map(status)
    text += f", limit {min(limits):,}"
    if max(limits) > min(limits):
        text += f" to {max(limits):,}"
    return f"{text} in each worker" if "workers" in status else text


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
