"""Which thread runs a turn: one module for each paradigm, all behind `Paradigm`."""

from bucketwheel.fastcore.dispatcher import Desk, Turns
from bucketwheel.fastcore.turn import Turn
from bucketwheel.paradigms.base import Options, Paradigm
from bucketwheel.paradigms.names import PARADIGMS
from bucketwheel.paradigms.thread_per_connection import ThreadPerConnection
from bucketwheel.paradigms.thread_per_object import ThreadPerObject
from bucketwheel.paradigms.thread_per_request import ThreadPerRequest
from bucketwheel.paradigms.thread_pool import ThreadPool
from bucketwheel.paradigms.threads import Threads

__all__ = [
    "PARADIGMS",
    "Desk",
    "Options",
    "Paradigm",
    "ThreadPerConnection",
    "ThreadPerObject",
    "ThreadPerRequest",
    "ThreadPool",
    "Threads",
    "Turn",
    "Turns",
]
