from typing import Any

from bucketwheel.fastcore.writes import Receipt

class RecordCollector:
    def put(self, record: Any) -> None: ...
    def receipt(self) -> Receipt | None: ...
