import trio
import trio.testing

from bucketwheel.clients.timers import Alarms


def test_overdue_tasks_wake_in_small_groups_and_later_ones_on_time():
    woken, seen = [], set()

    async def sleep(alarms, moment):
        with alarms.at(moment):
            await trio.sleep_forever()
        woken.append(trio.current_time())

    async def main():
        alarms = Alarms()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(alarms.run)
            for moment in [9] + [0] * 100:
                nursery.start_soon(sleep, alarms, moment)
            while len(woken) < 100:
                seen.add(len(woken))
                await trio.lowlevel.checkpoint()
            await trio.sleep(1)
            await sleep(alarms, 5)
            await trio.sleep_until(10)
            nursery.cancel_scope.cancel()

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert woken == [0] * 100 + [5, 9]
    assert len(seen) > 5
