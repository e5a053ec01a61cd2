"""Each check of a history can fail."""

from chaos import history
from chaos.history import Fault, Span

LEASE = 3


def span(pid, epoch, start, end, number=1, finished=True):
    return Span(pid, "meter", number, epoch, start, end, finished)


def test_an_acknowledged_frame_needs_a_handler_that_finished():
    handlers = [span(1, 1, 0, 1), span(1, 1, 1, 2, number=2, finished=False)]
    assert history.missing_frames([("meter", 1), ("meter", 2)], handlers) == [("meter", 2)]


def test_an_overlap_is_excused_only_for_a_stranded_handler_with_a_lower_epoch():
    old, new = span(1, 1, 0, 10), span(2, 2, 5, 6)
    frozen = Fault("freeze", 1, 1, 9)
    assert history.forbidden_overlaps([old, new], [frozen], LEASE) == []
    assert history.forbidden_overlaps([old, new], [], LEASE) == [(old, new)]
    assert history.forbidden_overlaps([span(1, 3, 0, 10), new], [frozen], LEASE)
    assert history.forbidden_overlaps([span(1, 2, 0, 10), new], [frozen], LEASE)


def test_a_cut_off_node_may_start_nothing_past_its_lease():
    late, cut = span(1, 1, 5, 7), Fault("cut", 1, 1, 9)
    assert history.started_in_doubt([span(1, 1, 3, 4), late], [cut], LEASE) == [late]
    assert history.forbidden_overlaps([late, span(2, 2, 6, 8)], [cut], LEASE)


def test_numbers_and_epochs_may_not_fall():
    assert history.out_of_order([span(1, 1, 0, 1, number=2), span(2, 2, 2, 3)], [], LEASE)
    assert history.out_of_order([span(1, 2, 0, 1), span(2, 1, 2, 3)], [], LEASE)


def test_a_holder_counts_unless_it_was_told_that_it_had_lost():
    def event(kind, pid, at):
        return {"kind": kind, "pid": pid, "at": at, "device": "d", "number": 1, "epoch": pid}

    events = [event("permit", 1, 0), event("permit", 2, 5)]
    events += [event("permit-end", 2, 6), event("permit-end", 1, 9)]
    frozen = [Fault("freeze", 1, 1, 8)]
    assert history.most_holders(events, frozen) == 2
    assert history.most_holders([*events, event("permit-lost", 1, 9)], frozen) == 1


def test_repeats_and_waits_are_found():
    runs = [{"kind": "partition", "key": key} for key in (1, 2, 1)]
    assert history.repeated_partitions(runs) == [1]
    assert history.longest_wait([1, 2], 0, 9) == 7
