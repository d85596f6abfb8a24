"""The oracle's devices: a thread for each, which waits for the others at every collective."""

import concurrent.futures
import threading

_device = threading.local()


class Diverged(Exception):
    """Some devices reach a collective and others do not, so the program has no value."""


def gathered(value):
    """The values that all devices hand in at this point."""
    return _device.meet("collective", value)


def on_each_device(fun, count):
    """`[fun(i) for i in range(count)]`, where `fun` may call `gathered`."""
    handed_in, rounds = [None] * count, []
    barrier = threading.Barrier(count, action=lambda: rounds.append(list(handed_in)))

    def run(i):
        def meet(place, value):
            handed_in[i] = place, value
            barrier.wait()
            places, values = zip(*rounds[-1])
            if len(set(places)) > 1:
                raise Diverged
            return values

        _device.meet = meet
        try:
            return meet("end", fun(i))[i]
        except Diverged:
            raise
        except BaseException:
            barrier.abort()
            raise

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(run, i) for i in range(count)]
    runs_that_caused_it = [each for each in runs if not isinstance(each.exception(), threading.BrokenBarrierError)]
    return [each.result() for each in runs_that_caused_it]
