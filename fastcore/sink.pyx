"""The part of a sink that runs for every record: put(), in a turn."""

from bucketwheel.fastcore cimport tap
from bucketwheel.fastcore.native cimport peek
from bucketwheel.fastcore.turn cimport Turn, running_turn
from bucketwheel.fastcore.writes cimport Receipt, Write, WriteQueue, new_write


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
        if peek(&turn.runner.hub.is_tapped):
            show_to_tap(turn, record)
        cdef Write write = write_of_call(turn, queue)
        if write is None:
            write = new_write(queue, record)
            write.next_of_call, turn.writes = turn.writes, write
        else:
            write.add(record)

    def receipt(self):
        """In a hook: tells later turns what became of the records that this call has put.

        None if it has put none.
        """
        cdef Turn turn = running_turn()
        cdef Write write = None if turn is None else write_of_call(
            turn, turn.runner.queues.get(self)
        )
        if write is None:
            return None
        if write.receipt is None:
            write.receipt = Receipt.__new__(Receipt)
        return write.receipt


cdef int show_to_tap(Turn turn, object record) except -1:
    if turn.outbound is None or peek(&turn.outbound.tap_stream) <= 0:
        return 0
    cdef bytes text = turn.runner.hub.tap_describe(record)
    if text is not None:
        tap.record(turn.runner.hub, peek(&turn.outbound.tap_stream), tap.DECODED, text, len(text),
                   NULL, 0)
    return 0


cdef inline Write write_of_call(Turn turn, WriteQueue queue):
    cdef Write write = turn.writes
    while write is not None and write.queue is not queue:
        write = write.next_of_call
    return write
