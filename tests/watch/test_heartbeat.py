"""A host that waits for its GPU is told from one that is only slow."""

import os
import sys
import threading
import time

import pytest
import torch

from parcheck.watch.recording import heartbeat
from parcheck.watch.recording.writer import LogWriter


class Stuck:
    """Its methods block in native code, as a tensor's do behind a stream that is stuck."""

    def __init__(self, pipe):
        self.rounds = 0
        self.item = self.wait = os.fdopen(pipe, "rb").read


def loops(x, is_over):
    square = torch.ones(200, 200)
    while not is_over.is_set():
        square @ square
        x.rounds += 1


def reads_an_item(x, is_over):
    max(0, len(x.item()))


def waits_for_something_else(x, is_over):
    x.wait(int("1"))


@pytest.mark.parametrize("host", [reads_an_item, waits_for_something_else, loops])
def test_only_one_long_tensor_operation_may_be_a_wait_for_the_gpu(host):
    writer, main = LogWriter(-1, (0, 1), sees_waits=True), heartbeat._MainThread()
    writer.has_queued = True
    (reading, writing), is_over, looks = os.pipe(), threading.Event(), []
    # Under xdist there are threads that `threading` does not list.
    others, x = set(sys._current_frames()) - {threading.get_ident()}, Stuck(reading)

    def look():
        ignored = {*others, threading.get_ident()}
        while len(looks) < (1000 if host is reads_an_item else 6) and not any(looks):
            rounds = x.rounds
            time.sleep(0.02)
            while host is loops and x.rounds < rounds + 2:  # however busy the machine is
                time.sleep(0.02)
            looks.append(heartbeat._look(writer, ignored, main)[1].in_operation)
        is_over.set()
        os.close(writing)

    looker = threading.Thread(target=look)
    looker.start()
    host(x, is_over)
    looker.join()
    assert any(looks) == (host is reads_an_item)
