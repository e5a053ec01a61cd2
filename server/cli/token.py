"""bucketwheel token: print what a device must give after its id in HELLO."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.tokens import device_token, read_secret
from bucketwheel.server.cli.sources import load_settings, setting_flags
from bucketwheel.server.cli.terminal import short_errors
from bucketwheel.server.collector.admission import ID_RULE, is_device_id
from bucketwheel.server.errors import StartupError


@setting_flags(["device_secret_file"])
def token(
    id: str,
    /,
    *,
    config: Annotated[Path | None, Parameter(metavar="FILE.toml")] = None,
    **flags: str,
) -> None:
    """Print a device's token for the collector.

    Parameters
    ----------
    id
        The device's id, exactly as it gives it in HELLO.
    config
        The server's TOML file of settings.
    """
    with short_errors():
        secret_file = load_settings(flags, config).device_secret_file
        if secret_file is None:
            raise StartupError("Give --device-secret-file, the same file as the collector's.")
        if not is_device_id(id):
            raise StartupError(f"The collector would refuse {id!r}: {ID_RULE}.")
        try:
            print(device_token(read_secret(secret_file), id))
        except ValueError as error:
            raise StartupError(str(error)) from None
