"""A host that waits for its GPU is told from one that is only slow."""

import os
import threading
import time

import pytest
import torch

from parcheck.watch.recording import heartbeat
from parcheck.watch.recording.writer import LogWriter


class Stuck:
    """Its methods block in native code, as a tensor's do behind a stream that is stuck."""

    def __init__(self, pipe):
        self.item = self.wait = os.fdopen(pipe, "rb").read


def loops(x, is_over):
    square = torch.ones(200, 200)
    while not is_over.is_set():
        square @ square


def reads_an_item(x, is_over):
    max(0, len(x.item()))


def waits_for_something_else(x, is_over):
    x.wait(int("1"))


@pytest.mark.parametrize("host", [reads_an_item, waits_for_something_else, loops])
def test_only_one_long_tensor_operation_may_be_a_wait_for_the_gpu(host):
    writer, main = LogWriter(-1, (0, 1), sees_waits=True), heartbeat._MainThread()
    writer.has_queued = True
    (reading, writing), is_over, looks = os.pipe(), threading.Event(), []
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

    def look():
        for _ in range(6):
            time.sleep(0.05)
            _, stillness = heartbeat._look(writer, {*others, threading.get_ident()}, main)
            looks.append(stillness.in_operation)
        is_over.set()
        os.close(writing)

    looker = threading.Thread(target=look)
    looker.start()
    host(Stuck(reading), is_over)
    looker.join()
    assert all(looks[-3:]) == (host is reads_an_item)
