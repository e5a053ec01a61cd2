"""librdkafka's own mock cluster, which speaks Kafka's protocol on loopback.

confluent-kafka can start one but not steer it, so this calls the library that comes with it.
"""

import ctypes
import json
from importlib.util import find_spec

import psutil

from support.servers import require_server
from support.waiting import eventually

MISSING = "confluent-kafka is not installed"
TOPIC, PARTITIONS = "readings", 4
BROKER, PRODUCE_REQUEST = 1, 0


class Kafka:
    def __init__(self):
        require_server(find_spec("confluent_kafka"), MISSING)
        import confluent_kafka.cimpl

        maps = (each.path for each in psutil.Process().memory_maps())
        path = next((each for each in maps if "librdkafka" in each), confluent_kafka.cimpl.__file__)
        self._library = ctypes.CDLL(path)
        self._messages = []
        self._consumer = None

    def __enter__(self):
        quiet = self._call("conf_new", returns=ctypes.c_void_p)
        self._call("conf_set", quiet, b"log_level", b"0", None, ctypes.c_size_t(0))
        self._client = self._call(
            "new", 0, quiet, None, ctypes.c_size_t(0), returns=ctypes.c_void_p
        )
        self._cluster = self._call("mock_cluster_new", self._client, 1, returns=ctypes.c_void_p)
        self._call("mock_topic_create", self._cluster, TOPIC.encode(), PARTITIONS, 1)
        address = self._call("mock_cluster_bootstraps", self._cluster, returns=ctypes.c_void_p)
        self._address = ctypes.string_at(address).decode()
        self.url = f"kafka://{self._address}/{TOPIC}"
        return self

    def __exit__(self, *_):
        if self._consumer is not None:
            self._consumer.close()
        self._call("mock_cluster_destroy", self._cluster)
        self._call("destroy", self._client)

    def crash(self):
        self._call("mock_broker_set_down", self._cluster, BROKER)

    def start(self):
        self._call("mock_broker_set_up", self._cluster, BROKER)

    def fail_next(self, *codes):
        """Answer each of the next produce requests with one of these errors."""
        errors = (ctypes.c_int * len(codes))(*codes)
        count = ctypes.c_size_t(len(codes))
        self._call("mock_push_request_errors_array", self._cluster, PRODUCE_REQUEST, count, errors)

    def messages(self):
        """All that it has now, as (key, reading), in each partition's order."""
        from confluent_kafka import Consumer, TopicPartition

        partitions = [TopicPartition(TOPIC, number, 0) for number in range(PARTITIONS)]
        if self._consumer is None:
            options = {"group.id": "test", "enable.auto.commit": False, "fetch.wait.max.ms": 5}
            self._consumer = Consumer({"bootstrap.servers": self._address, **options})
            self._consumer.assign(partitions)
        total = sum(self._consumer.get_watermark_offsets(each)[1] for each in partitions)

        def has_all():
            for each in self._consumer.consume(10_000, 0.01):
                self._messages.append((each.key().decode(), json.loads(each.value())))
            return len(self._messages) >= total

        eventually(has_all)
        return self._messages

    def _call(self, name, *arguments, returns=None):
        function = self._library[f"rd_kafka_{name}"]
        function.restype = returns
        result = function(*arguments)
        return ctypes.c_void_p(result) if returns else None
