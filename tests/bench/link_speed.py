"""How fast bytes go from one core to another over loopback, and within one core's memory."""

import os
import socket
import time

import numpy as np

from .turns import pinned

BYTES = 1 << 30


def link_bytes_a_second() -> float:
    first, *_, last = sorted(os.sched_getaffinity(0))
    data = np.ones(BYTES, np.uint8).data
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if (sender := os.fork()) == 0:
            with pinned([last]), socket.create_connection(listener.getsockname()) as connection:
                connection.recv(1)
                connection.sendall(data)
            os._exit(0)
        room = np.ones(BYTES, np.uint8).data
        with pinned([first]), listener.accept()[0] as connection:
            start = time.perf_counter()
            connection.send(b"!")
            connection.recv_into(room, BYTES, socket.MSG_WAITALL)
            seconds = time.perf_counter() - start
        os.waitpid(sender, 0)
    return BYTES / seconds


def memory_bytes_a_second() -> float:
    source, target = np.ones(BYTES, np.uint8), np.ones(BYTES, np.uint8)
    start = time.perf_counter()
    np.copyto(target, source)
    return BYTES / (time.perf_counter() - start)
