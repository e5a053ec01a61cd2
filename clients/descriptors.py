"""Raise this process's limit on open descriptors. Each connection takes one."""

import resource
from contextlib import suppress

MOST_DESCRIPTORS = 1 << 20
SPARE_DESCRIPTORS = 64  # For a load generator's own files.


def raise_descriptor_limit() -> int:
    """As far as the system allows, since the usual soft limit is only 1,024. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
    if 0 <= soft < wanted:
        # Some systems allow less than their hard limit, and do not say how much.
        while wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break
            wanted //= 2
    return descriptor_limit()


def descriptor_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_DESCRIPTORS if soft == resource.RLIM_INFINITY else soft


def allow_connections(count: int) -> None:
    """Raise the limit for so many devices, or raise ValueError if it cannot go that far."""
    needed = count + SPARE_DESCRIPTORS
    if needed > (limit := raise_descriptor_limit()):
        raise ValueError(
            f"{count:,} devices need {needed:,} open files, and the limit is {limit:,}: "
            "use fewer devices, or raise the hard limit (ulimit -Hn)"
        )
