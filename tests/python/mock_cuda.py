"""Lets the backend's code for CUDA tensors run on the stand-in driver, which PyTorch itself cannot load.

A "CUDA tensor" here is a CPU tensor over the stand-in's device memory. Streams, events and copies are queued
on the stand-in. Other operations know nothing of streams, so the tests must not use them.
"""

import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from ctypes import byref, c_size_t, c_void_p

import torch
from support.commands import BUILD

os.environ["STAND_IN_GUARD"] = "0"
ctypes.CDLL(str(BUILD / "tests/stand_in/libnvidia-ml.so.1"))
driver = ctypes.CDLL(str(BUILD / "tests/stand_in/libcuda.so.1"))
GPU = torch.device("cuda", 0)
SEGMENT = 32 << 20
NON_BLOCKING, NO_TIMING, NOT_READY = 1, 2, 600
Plain, plain_empty, plain_from_dlpack = torch._C.TensorBase, torch.empty, torch.from_dlpack


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status in (0, NOT_READY), (name, status)
    return status


class Event:
    def __init__(self):
        self.handle = c_void_p()
        call("cudaEventCreateWithFlags", byref(self.handle), NO_TIMING)

    def record(self, stream):
        call("cudaEventRecord", self.handle, stream.handle)

    def query(self):
        return call("cudaEventQuery", self.handle) == 0


class Stream:
    def __init__(self, device=None, priority=0):
        self.handle = c_void_p()
        if device:
            call("cudaStreamCreateWithFlags", byref(self.handle), NON_BLOCKING)
        self.cuda_stream = self.handle.value or 0

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        call("cudaStreamWaitEvent", self.handle, event.handle, 0)

    def synchronize(self):
        call("cudaStreamSynchronize", self.handle)


class Current(threading.local):
    stream = Stream()


current = Current()


@contextlib.contextmanager
def on_stream(stream):
    before, current.stream = current.stream, stream
    yield
    current.stream = before


class Future(torch.futures.Future):
    def __class_getitem__(cls, item):
        return cls

    def __init__(self, devices=None):
        super().__init__()
        self.is_on_gpu, self.event = bool(devices), None

    def set_result(self, result):
        self.event = current.stream.record_event() if self.is_on_gpu else None
        super().set_result(result)

    def join(self):
        if self.event:
            current.stream.wait_event(self.event)

    def wait(self):
        self.join()
        return super().wait()

    def then(self, callback):
        self.join()
        return super().then(callback)


# ---- Memory. As by the caching allocator, a freed block is overwritten unless other streams use it ----

segments, windows, freed, shared = [], [], [], set()
used = SEGMENT


def allocate(shape, dtype):
    global used
    while freed:
        address, size = freed.pop()
        if address not in shared:
            call("cudaMemsetAsync", c_void_p(address), 0x55, c_size_t(size), current.stream.handle)
    size = torch.Size(shape).numel() * dtype.itemsize
    room = size // 512 * 512 + 512
    if used + room > SEGMENT:
        call("cudaMalloc", byref(start := c_void_p()), c_size_t(SEGMENT))
        segments.append(range(start.value, start.value + SEGMENT))
        used = 0
    address, used = segments[-1].start + used, used + room
    block = (ctypes.c_char * room).from_address(address)
    weakref.finalize(block, freed.append, (address, room))
    return torch.frombuffer(block, dtype=torch.uint8)[:size].view(dtype).view(shape)


def start_of(tensor):
    return tensor.untyped_storage().data_ptr()


def is_cuda(tensor):
    return any(start_of(tensor) in extent for extent in (*segments, *windows))


def from_dlpack(capsule):
    ctypes.pythonapi.PyCapsule_GetPointer.restype = c_void_p
    fields = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
    device_type = ctypes.c_int32.from_address(fields + 8)
    is_on_gpu, device_type.value = device_type.value == 2, 1
    tensor = plain_from_dlpack(capsule)
    if is_on_gpu:
        windows.append(extent := range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
        weakref.finalize(tensor.untyped_storage(), windows.remove, extent)
    return tensor


# ---- Copies ----

copies, numbers = {}, itertools.count(1)


@ctypes.CFUNCTYPE(None, c_size_t)
def run_copy(number):
    with torch.inference_mode():
        Plain.copy_(*copies[number])


def copy(target, source):
    if not target.is_cuda:
        return Plain.copy_(target, source)
    copies[number := next(numbers)] = target, source
    call("cudaLaunchHostFunc", current.stream.handle, run_copy, c_size_t(number))
    return target


def to(tensor, *where, **options):
    if where != ("cuda",):
        return Plain.to(tensor, *where, **options)
    result = allocate(tensor.shape, tensor.dtype)
    return Plain.copy_(result, tensor)


def to_cpu(tensor):
    if tensor.is_cuda:
        current.stream.synchronize()
    return tensor.clone()


def empty(shape, dtype=torch.float32, device=None):
    if device not in ("cuda", GPU):
        return plain_empty(shape, dtype=dtype, device=device)
    return allocate((shape,) if isinstance(shape, int) else shape, dtype)


def install():
    """For a rank, after the fork."""
    torch.Tensor.is_cuda = property(is_cuda)
    torch.Tensor.is_cpu = property(lambda tensor: not tensor.is_cuda)
    torch.Tensor.device = property(lambda tensor: GPU if tensor.is_cuda else Plain.device.__get__(tensor))
    torch.Tensor.record_stream = lambda tensor, stream: shared.add(start_of(tensor))
    torch.Tensor.copy_, torch.Tensor.to, torch.Tensor.cpu = copy, to, to_cpu
    torch.empty, torch.from_dlpack, torch.futures.Future = empty, from_dlpack, Future
    torch.cuda.Event, torch.cuda.Stream, torch.cuda.stream = Event, Stream, on_stream
    torch.cuda.current_stream = lambda device: current.stream
    torch._C._cuda_getCurrentRawStream = lambda gpu: current.stream.cuda_stream
    torch.cuda.set_device = lambda device: call("cudaSetDevice", 0)
    torch.cuda.synchronize = lambda device: call("cudaDeviceSynchronize")
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch._C._get_accelerator = lambda: torch.device("cuda")
    torch.cuda.device_count, torch.cuda.current_device = lambda: 1, lambda: 0
