"""A job template: a function of the app, and the typed parameters that a submission fills in."""

import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import msgspec

from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.errors import StartupError
from bucketwheel.server.jobs.messages import Open
from bucketwheel.server.jobs.model import BadJob, Key, Lives, WrongState
from bucketwheel.server.jobs.placement import Dispatch, Places

Values = dict[str, Any]
Split = Callable[..., Iterable[tuple[Key, Mapping[str, Any]]]]
Combine = Callable[[Sequence[Any]], object]
JobDone = Callable[[Values], object]

MAX_KEY_LENGTH = 1024
MAX_PARAMETER_BYTES = 64 * 1024  # For one partition.
EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
JSON_TYPES = {int: "integer", float: "number", bool: "boolean"}
JSON_TYPES |= {list: "array", tuple: "array", set: "array", frozenset: "array", dict: "object"}


class Parameters:
    """Those that a function takes by name."""

    def __init__(self, function: Callable[..., object], *, after_device: bool = False) -> None:
        name = getattr(function, "__name__", repr(function))
        listed = list(inspect.signature(function).parameters.values())
        if after_device:
            if not listed or listed[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
                raise StartupError(f"{name} is a job, so it must take a device first.")
            del listed[0]
        for each in listed:
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise StartupError(f"A job's parameters are given by name, so not {name}'s {each}.")
        self.names = [each.name for each in listed]
        self.required = [each.name for each in listed if each.default is each.empty]
        self._defaults = {x.name: x.default for x in listed if x.default is not x.empty}
        written = {
            each.name: each.annotation for each in listed if each.annotation is not each.empty
        }
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        try:
            self.types = get_type_hints(
                SimpleNamespace(__annotations__=written), scope, include_extras=True
            )
        except NameError as error:
            raise StartupError(f"Cannot read the types of {name}'s parameters: {error}.") from None

    def parsed(self, given: Mapping[str, object]) -> Values:
        """Those of `given` that it takes, from text or from JSON."""
        return {
            name: _converted(name, given[name], self.types.get(name, str))
            for name in self.names
            if name in given
        }

    def describe(self, name: str) -> Values:
        """For a form. The default is only for people to read."""
        kind, choices = _json_type(self.types.get(name, str))
        default = self._defaults.get(name)
        return {
            "name": name,
            "type": kind,
            "choices": choices,
            "required": name in self.required,
            "default": None if name in self.required else reprlib.repr(default),
        }

    def require(self, values: Values, who: str) -> None:
        if missing := [name for name in self.required if name not in values]:
            raise BadJob(f"{who} needs {', '.join(f'{name}=...' for name in missing)}")


class Template:
    def __init__(
        self,
        function: Callable[..., object],
        *,
        idempotent: bool = False,
        partitions: Split | None = None,
        combine: Combine | None = None,
    ) -> None:
        self.name: str = function.__name__
        self.function = function
        self.idempotent = idempotent
        self.combine = combine
        self.is_per_device = partitions is None
        self._own = Parameters(function, after_device=self.is_per_device)
        self._split = partitions
        self._of_split = None if partitions is None else Parameters(partitions)

    def describe(self) -> Values:
        first = self._of_split or self._own
        parameters = [first.describe(name) for name in first.names]
        # Under partitions=, each partition may supply these itself.
        others = [name for name in self._own.names if name not in (*first.names, "key")]
        parameters += [self._own.describe(name) | {"required": False} for name in others]
        return {
            "name": self.name,
            "description": inspect.getdoc(self.function),
            "per_device": self.is_per_device,
            "parameters": parameters,
        }

    def arguments(self, given: Mapping[str, object]) -> Values:
        """What every partition gets of the submitted parameters. Raises BadJob."""
        first = self._of_split or self._own
        known = list(dict.fromkeys(first.names + self._own.names))
        for name in given:
            if name not in known:
                raise BadJob(
                    f"{self.name} has no parameter {name!r}.{did_you_mean(name, known)} "
                    f"It takes: {', '.join(known) or 'none'}."
                )
        values = first.parsed(given)
        first.require(values, self.name)
        untyped = values.keys() - self._own.types.keys()  # These keep the type that `first` gave.
        return self._own.parsed({name: given[name] for name in given.keys() - untyped}) | {
            name: values[name] for name in untyped if name in self._own.names
        }

    def split(self, given: Mapping[str, object]) -> Iterator[tuple[Key, bytes]]:
        """Each partition's key and packed parameters, checked as it comes. Raises BadJob."""
        assert self._split is not None and self._of_split is not None
        shared = self.arguments(given)
        for_template = given.keys() - self._of_split.names
        try:
            for partition in self._split(**self._of_split.parsed(given)):
                match partition:
                    case (str() | int() as key, Mapping() as own):
                        packed = msgspec.msgpack.encode(dict(own))
                    case _:
                        raise BadJob(
                            f"{self.name}'s partitions must each be (key, {{parameters}}), with "
                            f"a str or an int for a key, not {reprlib.repr(partition)}."
                        )
                if len(str(key)) > MAX_KEY_LENGTH or len(packed) > MAX_PARAMETER_BYTES:
                    raise BadJob(
                        f"Partition {key!r:.80} is too large: a key may have {MAX_KEY_LENGTH} "
                        f"characters, and its parameters {MAX_PARAMETER_BYTES} bytes."
                    )
                if both := for_template & own.keys():
                    raise BadJob(f"{min(both)} cannot be given: {self.name}'s partitions set it.")
                self.arguments_of(key, packed, shared)
                yield key, packed
        except BadJob:
            raise
        except (Exception, SystemExit) as error:
            raise BadJob(f"{self.name}'s partitions raised {error!r:.500}.") from error

    def arguments_of(self, key: Key, packed: bytes, shared: Values) -> Values:
        """All that one partition of a template with partitions= is called with."""
        values = ({"key": key} if "key" in self._own.names else {}) | shared
        for name, value in msgspec.msgpack.decode(packed).items():
            if name not in self._own.names:
                raise BadJob(f"Partition {key!r} has {name!r}, which {self.name} does not take.")
            values[name] = _converted(name, value, self._own.types.get(name, Any))
        self._own.require(values, f"Partition {key!r} of {self.name}")
        return values


def _json_type(kind: Any) -> tuple[str, list[object] | None]:
    """The JSON type to submit a value as, and its choices if it has a fixed set."""
    origin, arguments = get_origin(kind), [each for each in get_args(kind) if each is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(arguments) == 1):
        return _json_type(arguments[0])
    if isinstance(kind, type) and issubclass(kind, Enum):
        origin, arguments = Literal, [each.value for each in kind]
    if origin is Literal and arguments and all(isinstance(x, str | int) for x in arguments):
        return JSON_TYPES.get(type(arguments[0]), "string"), arguments
    return JSON_TYPES.get(origin or kind, "string"), None


def _converted(name: str, value: object, kind: Any) -> object:
    try:
        if isinstance(value, str) and bytes in (kind, *get_args(kind)):
            value = value.encode(errors="surrogateescape")  # msgspec would read it as base64.
        result = msgspec.convert(value, kind, strict=False)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        if kind not in EXPECTED:
            raise BadJob(f"{name} cannot be {reprlib.repr(value)}: {error}.") from None
        raise BadJob(f"{name} must be {EXPECTED[kind]}, not {reprlib.repr(value)}.") from None
    if isinstance(value, str) and isinstance(result, float) and not math.isfinite(result):
        raise BadJob(f"{name} must be a finite number, not {value!r}.")
    return result


class PerAppTemplate(Template):
    """A job for devices, on a server with several apps: each device runs its own app's.

    Their parameters may differ, so a partition parses them, once it knows its device.
    """

    def __init__(self, templates: Mapping[Handlers, Template]) -> None:
        self._templates = templates
        first = next(iter(templates.values()))
        self.name, self.combine, self.is_per_device = first.name, first.combine, True
        self.idempotent = all(each.idempotent for each in templates.values())
        self.function = self._run

    def describe(self) -> Values:
        """With every app's parameters. One is required only if all the apps require it."""
        each_app = [each.describe() for each in self._templates.values()]
        same: dict[str, list[Values]] = {}
        for parameter in (parameter for app in each_app for parameter in app["parameters"]):
            same.setdefault(parameter["name"], []).append(parameter)
        parameters = [
            each[0] | {"required": sum(x["required"] for x in each) == len(each_app)}
            for each in same.values()
        ]
        return each_app[0] | {"parameters": parameters}

    def arguments(self, given: Mapping[str, object]) -> Values:
        errors = []
        for template in self._templates.values():
            try:
                template.arguments(given)
                return {"given": given}
            except BadJob as error:
                errors.append(error)
        raise errors[0]

    def _run(self, device: Device, given: Mapping[str, object]) -> object:
        if (template := self._templates.get(device.connection._app)) is None:
            raise BadJob(f"{device.id!r} is a device of {device.app}, which has no job {self.name}")
        return template.function(device, **template.arguments(given))


class AppJobs(NamedTuple):
    app: Handlers
    templates: Mapping[str, Template]
    dispatch: Dispatch | None
    job_done: JobDone | None = None


class TemplateCatalogue:
    """The apps' templates, and whether a job that was made elsewhere, or earlier, fits them."""

    def __init__(self, apps: Sequence[AppJobs]) -> None:
        """Raises StartupError for jobs that cannot share their name."""
        self._owners: dict[str, list[AppJobs]] = {}
        for each in apps:
            for name in each.templates:
                self._owners.setdefault(name, []).append(each)
        self._apps = apps
        self._app_count = len(apps)
        self.has_job_done = any(each.job_done for each in apps)
        self.templates = {name: self._merged(name) for name in self._owners}
        self.dispatch = self._dispatch if any(each.dispatch for each in apps) else None

    def _merged(self, name: str) -> Template:
        templates = {each.app: each.templates[name] for each in self._owners[name]}
        first, *others = templates.values()
        for other in others:
            are_for_devices = first.is_per_device and other.is_per_device
            if first.combine != other.combine or not (
                are_for_devices or first.function == other.function
            ):
                raise StartupError(
                    f"Two apps have a job named {name}. Only jobs for devices may share a name, "
                    "and only with the same combine=. Rename one."
                )
        return PerAppTemplate(templates) if first.is_per_device and self._app_count > 1 else first

    def _dispatch(self, name: str, key: Key, places: Places) -> Any:
        hooks = (each.dispatch for each in self._owners.get(name, ()) if each.dispatch)
        return hook(name, key, places) if (hook := next(hooks, None)) else None

    def job_done(self, job: Values) -> None:
        """Call the hook of each app that has this job, or of every app if none has any longer."""
        apps = self._owners.get(job["name"], self._apps)
        for hook in dict.fromkeys(each.job_done for each in apps if each.job_done):
            hook(job)

    def has_lasting_ids(self, name: str) -> bool:
        return all(each.app.has_lasting_ids for each in self._owners[name])

    def apps_with(self, name: str) -> set[str] | None:
        """The names of the apps that have this job, or None if all do."""
        owners = self._owners[name]
        return {each.app.name for each in owners} if len(owners) < self._app_count else None

    def named(self, name: str) -> Template:
        if name not in self.templates:
            raise BadJob(
                f"The app has no job named {name!r}.{did_you_mean(name, self.templates)} "
                f"It has: {', '.join(self.templates) or 'none; add one with @app.job'}."
            )
        return self.templates[name]

    def fit(self, job: Open, lives: Lives) -> tuple[Template, Values]:
        """Its template and shared arguments. Raises a JobError if none of `lives` can run it."""
        template = self.named(job.name)
        if template.is_per_device != job.is_per_device:
            raise WrongState(f"{job.name} has gained or lost partitions=. Submit it afresh.")
        is_lasting = self.has_lasting_ids(job.name)
        if job.is_per_device and not (is_lasting or job.lives.items() & lives.items()):
            raise WrongState("Its devices were connections to an earlier server. Submit it afresh.")
        return template, template.arguments(job.parameters)
