"""A device's token for the collector: the HMAC-SHA256 of its id under a secret, in hex."""

import codecs
import hmac
import os
from pathlib import Path

MIN_SECRET_BYTES = 16  # Whoever has one token can try guesses at the secret as fast as they like.
MAX_SECRET_BYTES = 4096
HOW_TO_MAKE = "Make one with `openssl rand -hex 32 > FILE`."


def read_secret(path: str | os.PathLike[str]) -> bytes:
    """The file's bytes, less what an editor may add. ValueError names the cause and the fix."""
    try:
        with Path(path).expanduser().open("rb") as file:
            saved = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read the secret in {path}: {error.strerror}.") from None
    if saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"The secret in {path} is UTF-16. Save it as UTF-8.")
    if len(saved) > MAX_SECRET_BYTES:
        raise ValueError(f"The secret in {path} is over {MAX_SECRET_BYTES} bytes. {HOW_TO_MAKE}")
    secret = saved.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").strip()
    if len(secret) < MIN_SECRET_BYTES:
        raise ValueError(
            f"The secret in {path} is too short: {len(secret)} bytes, and it needs "
            f"{MIN_SECRET_BYTES}. {HOW_TO_MAKE}"
        )
    return secret


def device_token(secret: bytes, device_id: str) -> str:
    return hmac.digest(secret, device_id.encode(), "sha256").hex()
