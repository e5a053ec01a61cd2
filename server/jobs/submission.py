"""Check what an operator submits: the options, and the choice of devices. Raises BadJob."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import translate
from fractions import Fraction
from typing import Any

from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.server.devices.device import checked_id
from bucketwheel.server.jobs.errors import BadJob
from bucketwheel.server.jobs.model import JobOptions
from bucketwheel.server.setting_kinds import COUNT, DURATION, NUMBER, Kind, whole_number

DEFAULT_EXPIRES_SECONDS = 600.0

Groups = Mapping[str, str | None]  # Each known device's group, as text, by its id.


def parse_options(
    concurrency: object, rate: object, retries: object, expires: object
) -> JobOptions:
    options = JobOptions(
        concurrency=_parsed("--concurrency", concurrency, COUNT, None),
        rate=_parsed("--rate", rate, NUMBER, None),
        retries=_parsed("--retries", retries, whole_number(0, 100), 0),
        expires=_parsed("--expires", expires, DURATION, DEFAULT_EXPIRES_SECONDS),
    )
    if options.rate == 0:
        raise BadJob("--rate must be above 0. Leave it out for no limit.")
    return options


def failures_to_abort(abort_after: object, total: int) -> int | None:
    """From a count, or a percentage of all the partitions."""
    if abort_after is None:
        return None
    text = str(abort_after).strip()
    if re.fullmatch(r"\d{1,9}", text):
        return max(int(text), 1)
    if (share := re.fullmatch(r"(\d{0,3}\.?\d{1,9}) *%", text)) and Fraction(share[1]) <= 100:
        return max(math.ceil(Fraction(share[1]) * total / 100), 1)
    raise BadJob(f"--abort-after must be a count, or a share such as 5%, not {abort_after!r}.")


def choose_devices(
    list_devices: Callable[[], Groups],
    pattern: str | None,
    group: str | None,
    ids: Iterable[object] | None,
) -> list[str]:
    """Listed ids need not be known, since a server forgets its devices when it restarts."""
    if ids is not None:
        if pattern is not None or group is not None:
            raise BadJob("Give --ids alone, without --devices or --group.")
        return _listed(ids)
    if pattern is None and group is None:
        raise BadJob("Choose devices with --devices GLOB ('*' is all), --group or --ids FILE.")
    known = list_devices()
    chosen, wanted = list(known), []
    if pattern is not None:
        matches = re.compile(translate(pattern)).match
        chosen = [each for each in chosen if each == pattern or matches(each)]
        wanted.append(f"matches {pattern!r}")
    hint = ""
    if group is not None:
        groups = {each: name for each in chosen if (name := known[each]) is not None}
        chosen = [each for each, name in groups.items() if name == group]
        wanted.append(f"is in the group {group!r}")
        hint = did_you_mean(group, set(groups.values()))
    if not chosen:
        raise BadJob(
            f"No device {' and '.join(wanted)}, of the {len(known):,} that are known.{hint} "
            "`bucketwheel devices` lists them."
        )
    return sorted(chosen)


def _listed(ids: Iterable[object]) -> list[str]:
    if isinstance(ids, str):
        raise BadJob("ids must be a list of ids, not one text.")
    try:
        listed = list(dict.fromkeys(map(checked_id, ids)))
    except (TypeError, ValueError) as error:
        raise BadJob(f"In the list of ids, {error}.") from None
    if not listed:
        raise BadJob("The list of ids is empty, so it matches no device.")
    return listed


def _parsed(flag: str, value: object, kind: Kind, default: object) -> Any:
    try:
        return default if value is None else kind.parse(value)
    except (ValueError, OverflowError):
        raise BadJob(f"{flag} must be {kind.expected}, not {value!r:.80}.") from None
