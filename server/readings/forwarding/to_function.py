"""module:function: call a user's function, plain or async, with each batch."""

import importlib
import inspect
from collections.abc import Callable
from copy import copy
from typing import Any

from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.errors import SettingError
from bucketwheel.server.readings.forwarding.target import ForwardedReading, ForwardTarget

Function = Callable[[list[ForwardedReading]], object]


def load(name: str) -> Function:
    """Raises SettingError. An error in the user's own code passes through."""
    module_name, _, function_name = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        hint = " Leave out the .py." if module_name.endswith(".py") else ""
        raise SettingError(
            f"--forward: there is no module {module_name} in this folder or installed.{hint}"
        ) from None
    function: Function | None = getattr(module, function_name, None)
    if function is None or not callable(function):
        hint = "" if function else did_you_mean(function_name, vars(module))
        raise SettingError(f"--forward: {module_name} has no function {function_name}.{hint}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SettingError(f"--forward: {name} has a yield, so calling it would send nothing.")
    return function


class FunctionTarget(ForwardTarget):
    infers = True

    def __init__(self, function: Function, app_loop: AppLoop) -> None:
        self._function = function
        self._app_loop = app_loop

    def send(self, readings: list[ForwardedReading]) -> None:
        async def finish(call: Any) -> None:
            await call

        # Copies, since the position rests on the originals' ids.
        if inspect.isawaitable(call := self._function(list(map(copy, readings)))):
            self._app_loop.run(lambda: finish(call))
