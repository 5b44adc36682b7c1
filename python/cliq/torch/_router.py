"""A group's communicators, and which of them runs a call."""

import atexit
import os
import sys
import weakref
from functools import partial

import torch

from cliq._native import Comm
from cliq.errors import ArgumentError
from cliq.torch._call import CPU, Call
from cliq.torch._host import Background, Receive
from cliq.torch._streams import Lane, MessageLane, current_stream
from cliq.torch._work import FOREVER, Progress

ANY_SOURCE = -1


class Router:
    """The host's communicator has no GPU, and so pays for none. The others are made on first use."""

    def __init__(self, host: Comm, rank: int, timeout: float) -> None:
        self.host = host
        self.collectives: Lane | None = None
        self._messages: dict[tuple[int, int], MessageLane] = {}
        self._device: torch.device | None = None
        self._latest: weakref.ref[Background] | None = None  # it lives at least until it ends
        self._rank = rank
        self._timeout = timeout
        self._process = os.getpid()
        self._is_aborted = False
        atexit.register(self._close_at_exit)  # while callbacks can still run

    def place(self, device: torch.device) -> tuple[Comm, int | None]:
        """The communicator and the `when` of a blocking collective."""
        if device == CPU:
            return self.host, None
        comm = self._lane(device).comm
        assert comm
        return comm, current_stream(device.index)

    def run(self, call: Call) -> None:
        comm, when = self.place(call.device)
        for method, arguments in call.steps:
            method(comm, *arguments, when)
        call.copy_out()

    def start(self, call: Call) -> Progress:
        if call.device != CPU:
            return self._lane(call.device).start(call)
        background = Background(self.host, call)
        self._latest = weakref.ref(background)
        return background

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Progress:
        call = Call(tensor.device, [tensor])
        call.add(Comm.send, call.reads(tensor), tensor.nbytes, peer if tensor.is_cpu else 1, tag)
        if tensor.is_cpu:
            return Background(self.host, call)
        return self._message_lane(call.device, self._rank, peer).start(call)

    def receive(self, tensor: torch.Tensor, peer: int, tag: int) -> Progress:
        call = Call(tensor.device, [tensor])
        call.add(Comm.receive, call.writes(tensor), tensor.nbytes, peer if tensor.is_cpu else 0, tag)
        if tensor.is_cpu:
            return Receive(
                self.host, call, "any rank" if peer == ANY_SOURCE else f"rank {peer}", self._timeout
            )
        return self._message_lane(call.device, peer, self._rank).start(call)

    def _adopt_device(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise ArgumentError(f"the tensor is on {device}, but cliq takes CPU and CUDA tensors")
        if self._device not in (None, device):
            raise ArgumentError(f"the tensor is on {device}, but this rank uses {self._device} in this group")
        self._device = device

    def _lane(self, device: torch.device) -> Lane:
        if self.collectives is None or self.collectives.device != device:
            self._adopt_device(device)
            self.collectives = Lane(device, self.host.duplicate(device.index))
        return self.collectives

    def _message_lane(self, device: torch.device, sender: int, receiver: int) -> MessageLane:
        self._adopt_device(device)
        if sender in (receiver, ANY_SOURCE):
            raise ArgumentError("a message of a CUDA tensor needs a named peer, other than this rank")
        if (sender, receiver) not in self._messages:
            connect = partial(self.host.pair, sender, receiver, device.index)
            self._messages[sender, receiver] = MessageLane(device, connect)
        return self._messages[sender, receiver]

    def _lanes(self) -> list[Lane]:
        return [lane for lane in (self.collectives, *self._messages.values()) if lane]

    def _comms(self) -> list[Comm]:
        return [self.host, *(lane.comm for lane in self._lanes() if lane.comm)]

    def synchronize(self) -> None:
        if self._device:
            torch.cuda.current_stream(self._device).synchronize()
        if self.collectives:
            self.collectives.drain()
        for comm in self._comms():
            comm.check()

    def abort(self, reason: str) -> None:
        self._is_aborted = True
        for comm in reversed(self._comms()):  # the host's last, since it wakes threads that then go on
            comm.abort(reason.encode())

    def close(self, finishes: bool = True) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            if finishes and not self._is_aborted and not any(comm.has_raised() for comm in self._comms()):
                self._finish()
        finally:
            for comm in self._comms():
                comm.close()
            self.collectives, self._messages, self._device, self._latest = None, {}, None, None

    def _finish(self) -> None:
        """Peers need the calls that are still queued. Raises a fault on the GPU that nobody has seen."""
        if latest := self._latest and self._latest():
            latest.advance(FOREVER)
        for lane in self._lanes():
            lane.drain()
        if self._device:
            torch.cuda.synchronize(self._device)
        for lane in self._lanes():
            lane.check()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            self.close(finishes=not hasattr(sys, "last_value"))  # which an uncaught exception sets
