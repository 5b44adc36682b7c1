"""Calls on CPU tensors that go on in the library's background threads."""

import threading

import torch

from cliq._native import BACKGROUND, Comm, Request
from cliq.errors import ArgumentError, DeadlineError, Error, MismatchError
from cliq.torch._call import Call
from cliq.torch._work import FOREVER

_thread = threading.local()
_making_a_future = threading.Lock()


class Background:
    """The lock's holder owns the requests. If they are handed to callbacks, the last one releases it."""

    def __init__(self, comm: Comm, call: Call) -> None:
        self.results = call.results
        self._call = call
        self._lock = threading.Lock()
        self._requests: list[Request] = []
        self._error: Exception | None = None
        self._promise: torch.Future | None = None
        self._future: torch.Future | None = None
        for method, arguments in call.steps:
            if request := method(comm, *arguments, BACKGROUND):
                self._requests.append(request)

    def __del__(self) -> None:
        if self._requests:  # the callbacks keep the tensors alive
            self._hand_over()

    def wait(self, seconds: float) -> bool:
        if not self.advance(seconds):
            return False
        if self._error:
            raise self._error
        return True

    def has_ended(self) -> bool:
        return self.advance(0)

    def source(self) -> int:
        raise ArgumentError("only a receive has a source")

    def future(self) -> torch.Future:
        with _making_a_future:
            if self._future is not None:
                return self._future
            self._promise = torch.futures.Future()
            # Only an exception from a callback is an error to C++ too, as DDP needs.
            self._future = self._promise.then(self._outcome)
        if getattr(_thread, "is_calling_back", False):
            self.advance(FOREVER)  # the caller may wait for the future, which this thread would complete
        self._hand_over()
        return self._future

    def _outcome(self, _: object) -> list[torch.Tensor]:
        self.wait(FOREVER)
        return self.results

    def advance(self, seconds: float) -> bool:
        """Whether the call has ended in time, with or without an error."""
        if not self._lock.acquire(True, seconds):
            return False
        try:
            while self._requests:
                try:
                    if not self._requests[0].wait(seconds):
                        return False
                    self._note_end(None)
                except Error as error:
                    self._note_end(error)
            return True
        finally:
            self._lock.release()

    def _note_end(self, error: Error | None) -> None:
        del self._requests[0]
        self._error = self._error or error
        if not self._requests and not self._error:
            try:
                self._conclude()
            except Exception as late_error:  # it is for whoever waits
                self._error = late_error

    def _conclude(self) -> None:
        self._call.copy_out()

    def _hand_over(self) -> None:
        self.advance(0)
        self._lock.acquire()
        if not self._requests:
            self._release()
        for request in tuple(self._requests):
            request.when_done(self._call_back)

    def _call_back(self, error: Error | None) -> None:
        _thread.is_calling_back = True
        self._note_end(error)
        if not self._requests:
            self._release()

    def _release(self) -> None:
        self._lock.release()
        if self._promise:
            self._promise.set_result(None)


class Receive(Background):
    """The library gives a receive no deadline, and lets its message be short. PyTorch's users expect both."""

    def __init__(self, comm: Comm, call: Call, peer: str, timeout: float) -> None:
        super().__init__(comm, call)
        (self._request,) = self._requests
        self._peer = peer
        self._timeout = timeout

    def wait(self, seconds: float) -> bool:
        if seconds == FOREVER and not self.advance(self._timeout):
            late = DeadlineError(f"no message came from {self._peer} within {self._timeout:g} s")
            if not self._lock.acquire(blocking=False):
                raise late
            try:
                if self._requests:
                    self._request.cancel()
            finally:
                self._lock.release()
            self.advance(FOREVER)
            self._error = self._error and late  # unless it came just in time
        return super().wait(seconds)

    def source(self) -> int:
        self.wait(FOREVER)
        return self._request.envelope()[0]

    def _conclude(self) -> None:
        source, size = self._request.envelope()
        if size != self.results[0].nbytes:
            raise MismatchError(
                f"rank {source} sent {size} bytes, but the tensor has {self.results[0].nbytes}"
            )
        super()._conclude()
