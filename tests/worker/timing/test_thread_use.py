"""The CPU time of a process's other threads."""

import hashlib
import threading
import time

from runner.worker.timing.cpu import ThreadUse


def test_a_thread_that_is_still_running_is_counted_between_two_ticks():
    over, data = threading.Event(), bytes(2**26)

    def work():
        while not over.is_set():
            hashlib.sha256(data)  # without the GIL

    (thread := threading.Thread(target=work)).start()
    clock = time.pthread_getcpuclockid(thread.ident)
    try:
        for _ in range(100):
            use, began_s = ThreadUse(), time.clock_gettime(clock)
            own_s = time.thread_time()
            while time.thread_time() < own_s + 0.0005:
                pass
            asked_s = time.perf_counter()
            is_unseen = use.others_took_under(0.05)
            # What the thread took after that reading is at most the time that has passed since.
            took_s = time.clock_gettime(clock) - began_s - (time.perf_counter() - asked_s)
            assert not (is_unseen and took_s > 0.0003)
    finally:
        over.set()
        thread.join()
