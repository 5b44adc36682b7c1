"""What a group's methods return."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist

from cliq.errors import DeadlineError

FOREVER = -1.0  # to the library and to locks alike


class Progress(Protocol):
    """A call that has begun, in the background or on a stream."""

    results: list[torch.Tensor]

    def wait(self, seconds: float) -> bool:
        """Whether it ended in time. Raises its error."""

    def has_ended(self) -> bool: ...
    def future(self) -> torch.Future: ...
    def source(self) -> int: ...


class Work(dist.Work):
    def __init__(self, parts: Sequence[Progress]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else FOREVER
        for part in self._parts:
            if not part.wait(seconds):
                raise DeadlineError(f"the call has not ended within {seconds:g} s; it goes on")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(part.has_ended() for part in self._parts)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [tensor for part in self._parts for tensor in part.results]

    def get_future(self) -> torch.Future:
        futures = [part.future() for part in self._parts]
        if len(futures) == 1:
            return futures[0]
        return torch.futures.collect_all(futures).then(
            lambda _: [tensor for future in futures for tensor in future.wait()]
        )

    def source_rank(self) -> int:
        return self._parts[0].source()

    _source_rank = source_rank


# For blocking calls, whose Work PyTorch only waits for.
DONE = Work(())
