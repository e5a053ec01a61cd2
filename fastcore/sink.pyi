from typing import Any

class RecordCollector:
    def put(self, record: Any) -> None: ...
