"""Keeps the ports that launchers open off the host's network."""

import ctypes
import fcntl
import socket
import struct

CLONE_NEWUTS, CLONE_NEWNET = 0x04000000, 0x40000000
SIOCSIFFLAGS, SIOCSIFADDR = 0x8914, 0x8916
IFF_UP = 1


def isolate():
    """Where it is allowed, moves this process to a host named localhost that has only loopback."""
    if ctypes.CDLL(None).unshare(CLONE_NEWUTS | CLONE_NEWNET) != 0:
        return
    socket.sethostname("localhost")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        # With 127.0.0.1 alone, getaddrinfo takes the host to have no IPv4.
        second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(control, SIOCSIFADDR, second)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports
