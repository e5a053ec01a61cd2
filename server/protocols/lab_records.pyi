from datetime import tzinfo
from typing import Any

def add_hl7_results(
    data: dict[str, Any], text: str, marks: str, lf_ends: bool, zone: tzinfo | None
) -> None: ...
def read_astm(text: str, zone: tzinfo | None) -> tuple[str, float | None, dict[str, Any]]: ...
