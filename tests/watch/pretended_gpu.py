"""A GPU for the stream guard: real operations on the CPU, and CUDA's reports by hand."""

from contextlib import contextmanager

from parcheck import Mismatch
from parcheck.watch import log
from parcheck.watch.guards.streams import StreamGuard
from parcheck.watch.recording import operations

MAIN, SIDE = 0, 7


class PretendedGpu:
    """It holds every tensor but those named as the host's."""

    def __init__(self, rank=0):
        self.stream, self.pinned, self.held_back = MAIN, [], set()
        self.report = None
        self.rank, self.notes = rank, []
        self.guard = StreamGuard(self, self)
        self._seen = []
        operations.install()

    # As the guard's writer:

    identity = property(lambda self: (self.rank, 0))

    def note(self, *event):
        self.notes.append(log.encode(*event))

    def fail(self, cause, message):
        raise Mismatch(message, cause)

    # As its GPU:

    def report_to(self, report):
        self.report = report

    def is_in_use(self):
        return True

    def synchronize(self):
        self.report("wait_device")

    def is_capturing(self):
        return False

    def current_stream(self):
        return self.stream

    def holds(self, tensor):
        self._seen.append(tensor)  # CPU memory is reused unannounced, so none may be freed
        return not self.copies_directly(tensor)

    def copies_directly(self, tensor):
        return any(tensor is each for each in self.pinned)

    def is_held_back(self):
        return self.held_back.__contains__

    @contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def wait(self, stream, other):
        self.report("record", "event", other)
        self.report("wait_event", "event", stream)
