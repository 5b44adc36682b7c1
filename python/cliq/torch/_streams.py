"""Calls on CUDA tensors.

A blocking call is queued on the current stream. An asynchronous one goes to its lane's own stream, behind an
event of the current one, and `wait` makes the then current stream wait for it. The host waits for neither.
"""

import concurrent.futures
import time
from collections.abc import Callable

import torch

from cliq._native import Comm
from cliq.errors import ArgumentError
from cliq.torch._call import Call
from cliq.torch._work import FOREVER


def current_stream(gpu: int) -> int:
    # The public way makes a Stream object, which costs more than the rest of a call.
    return int(torch._C._cuda_getCurrentRawStream(gpu))


class Lane:
    """A communicator on a GPU, whose calls run in order, and a stream for them."""

    def __init__(self, device: torch.device, comm: Comm | None) -> None:
        self.device = device
        self.comm = comm
        self.stream = torch.cuda.Stream(device, priority=-1)

    def start(self, call: Call) -> "Queued":
        done = torch.cuda.Event()
        self._queue(call, torch.cuda.current_stream(self.device).record_event(), done)
        return Queued(self, call, done)

    def _queue(self, call: Call, ready: torch.cuda.Event, done: torch.cuda.Event) -> None:
        self.stream.wait_event(ready)
        for tensor in call.kept:  # or the caching allocator would reuse a tensor that its owner has dropped
            tensor.record_stream(self.stream)
        for method, arguments in call.steps:
            method(self.comm, *arguments, self.stream.cuda_stream)
        if call.copies:
            with torch.cuda.stream(self.stream):
                call.copy_out()
        done.record(self.stream)

    def check(self) -> None:
        if self.comm:
            self.comm.check()

    def drain(self) -> None:
        self.stream.synchronize()


class MessageLane(Lane):
    """Carries one rank's messages to one other, so that they wait behind no other call.

    Making its communicator takes both ranks. A thread does that, and queues the calls that came meanwhile;
    or else ranks that each begin with a send to the next would wait for each other.
    """

    def __init__(self, device: torch.device, connect: Callable[[], Comm]) -> None:
        super().__init__(device, None)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "cliq-connect")
        self._connecting = self._backlog = self._thread.submit(self._connect, connect)

    def _connect(self, connect: Callable[[], Comm]) -> None:
        torch.cuda.set_device(self.device)  # for this thread
        self.comm = connect()

    def start(self, call: Call) -> "Queued":
        if self.comm and self._backlog.done():
            return super().start(call)
        ready, done = torch.cuda.current_stream(self.device).record_event(), torch.cuda.Event()

        def queue() -> None:
            self._connecting.result()
            self._queue(call, ready, done)

        self._backlog = self._thread.submit(queue)
        return Queued(self, call, done, self._backlog)

    def drain(self) -> None:
        concurrent.futures.wait([self._backlog])
        super().drain()


class Queued:
    def __init__(
        self,
        lane: Lane,
        call: Call,
        done: torch.cuda.Event,
        backlog: concurrent.futures.Future[None] | None = None,
    ) -> None:
        self.results = call.results
        self._lane = lane
        self._done = done  # recorded once the backlog has been served
        self._backlog = backlog

    def wait(self, seconds: float) -> bool:
        """With a time limit, the host waits too, and so learns of a fault in this very call."""
        deadline = time.monotonic() + seconds
        while seconds != FOREVER and not self.has_ended():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0001)
        self._check()
        torch.cuda.current_stream(self._lane.device).wait_event(self._done)
        return True

    def has_ended(self) -> bool:
        return (self._backlog is None or self._backlog.done()) and bool(self._done.query())

    def future(self) -> torch.Future:
        """Complete at once. Its users' streams wait for the event that it records on the lane's."""
        self._check()
        future = torch.futures.Future(devices=[self._lane.device])
        with torch.cuda.stream(self._lane.stream):
            future.set_result(self.results)
        return future

    def source(self) -> int:
        raise ArgumentError("only a receive into a CPU tensor reports its source")

    def _check(self) -> None:
        if self._backlog:
            self._backlog.result()
        self._lane.check()
