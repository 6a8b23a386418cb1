"""The loop that runs the driver's coroutines."""

import time
from contextlib import closing
from functools import partial

import pytest

from farm.scheduler.loop import Loop


def complete(loop, work):
    promise = loop.start(work)
    with closing(loop):
        while not promise.done():
            loop.advance(block=True)
    return promise.result()


def test_the_look_ups_of_one_turn_are_made_together_and_none_twice():
    loop, asked = Loop(), []

    def squares(numbers):
        asked.append(numbers)
        return {number: number * number for number in numbers}

    async def fourth_power(number):
        return await loop.in_bulk(squares, await loop.in_bulk(squares, number))

    assert complete(loop, loop.gather(map(fourth_power, (1, 2, 3, 2)))) == [1, 16, 81, 16]
    assert asked == [[1, 2, 3], [4, 9]]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_run_that_is_ended_still_makes_the_writes_that_wait(error):
    loop, written = Loop(), []

    def write(number):
        time.sleep(0.05)
        written.append(number)

    async def fail():
        raise error

    writes = [loop.in_thread(partial(write, number), writes=True) for number in range(20)]
    with pytest.raises(error):
        complete(loop, loop.gather([*writes, fail()]))
    assert sorted(written) == list(range(20))
