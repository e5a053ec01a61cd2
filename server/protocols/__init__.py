"""The built-in protocols. Each module has `app(...)`, and a `decode` that does no I/O."""

NAMES = (
    "teltonika",
    "gt06",
    "jt808",
    "queclink",
    "h02",
    "gps103",
    "tk103",
    "wialon",
    "ruptela",
    "hl7",
    "astm",
    "syslog",
    "relp",
)
