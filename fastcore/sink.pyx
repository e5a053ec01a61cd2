"""The part of a sink that runs for every record: put(), in a turn."""

from bucketwheel.fastcore.turn cimport Turn, running_turn
from bucketwheel.fastcore.writes cimport Write, new_write


cdef class RecordCollector:
    """A subclass defines _put_and_wait(record), for callers that are not in a turn."""

    def put(self, record):
        """Have the sink write the record.

        In a hook this never blocks: the record joins the queue when the hook returns, and the reply
        waits for it. Anywhere else it returns once the record is written.
        """
        cdef Turn turn = running_turn()
        queue = None if turn is None else turn.runner.queues.get(self)
        if queue is None:
            return self._put_and_wait(record)
        cdef Write write = turn.writes
        while write is not None and write.queue is not queue:
            write = write.next_of_call
        if write is None:
            write = new_write(queue, record)
            write.next_of_call, turn.writes = turn.writes, write
        else:
            write.add(record)
