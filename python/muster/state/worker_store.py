"""The store of a script that a worker runs."""

import json
import mmap
import os
import socket
import stat
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from ..reports import inherited_descriptor
from .store import LostError, Source, Status, Terms

LONGEST_REPLY = 1 << 20
# The worker holds two snapshots of a rank while it lends a third buffer.
KEPT_MAPPINGS = 3


def spelt(source: Source) -> dict[str, Any]:
    return {"from": source.kind, "point": {"generation": source.generation, "step": source.step}}


class WorkerStore:
    def __init__(self) -> None:
        self.place = os.environ["MUSTER_OUTPUT_DIR"]
        self._socket = socket.socket(fileno=os.dup(inherited_descriptor("MUSTER_STATE_FD", stat.S_IFSOCK)))
        self._socket.setblocking(True)
        self._reply = bytearray(LONGEST_REPLY)
        self._status = Status()
        # Faulting a buffer's pages in takes longer than filling them, so it is done beside the training.
        self._mapper = ThreadPoolExecutor(1, "muster-state")
        self._mappings: dict[int, mmap.mmap] = {}
        self._loan: tuple[int, Future[mmap.mmap]] | None = None

    def tell(self, **request: object) -> None:
        self._socket.send(json.dumps(request).encode())

    def _receive(self, flags: int = 0) -> tuple[dict[str, Any], int]:
        size, extras, _, _ = self._socket.recvmsg_into([self._reply], 64, flags | socket.MSG_CMSG_CLOEXEC)
        if size == 0:
            raise ConnectionError("the worker has gone")
        reply = json.loads(self._reply[:size])
        if "status" in reply:
            self._status = Status(**{name: reply["status"][name] for name in vars(self._status)})
        return reply, memoryview(extras[0][2]).cast("i")[0] if extras else -1

    def _ask(self, **request: object) -> tuple[dict[str, Any], int]:
        self.tell(**request)
        while True:
            reply, descriptor = self._receive()
            if "error" in reply:
                raise (LostError if reply["error"]["lost"] else OSError)(reply["error"]["message"])
            if "status" not in reply:
                return reply, descriptor

    def status(self) -> Status:
        try:
            while True:
                self._receive(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return self._status

    def open(self) -> Terms:
        terms = self._ask(open=True)[0]["sources"]
        sources = [Source(one["from"], one["point"]["generation"], one["point"]["step"]) for one in terms["sources"]]
        keys = ("may_start_fresh", "checkpoint_step", "checkpoint_every", "snapshot_every", "snapshot_budget")
        return Terms(sources, *map(terms.get, keys))

    def fetch(self, source: Source, rank: int) -> tuple[torch.Tensor, bytes]:
        reply, descriptor = self._ask(fetch={"source": spelt(source), "rank": rank})
        data_bytes, metadata_bytes = reply["files"]["data_bytes"], reply["files"]["metadata_bytes"]
        memory = mmap.mmap(descriptor, data_bytes + metadata_bytes, access=mmap.ACCESS_COPY)
        os.close(descriptor)
        return torch.frombuffer(memory, dtype=torch.uint8, count=data_bytes), memory[data_bytes:]

    def restored(self, source: Source) -> None:
        self.tell(restored=spelt(source))

    def _map(self, buffer_id: int, descriptor: int) -> mmap.mmap:
        try:
            known = self._mappings.pop(buffer_id, None)
            self._mappings[buffer_id] = known or mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        finally:
            os.close(descriptor)
        while len(self._mappings) > KEPT_MAPPINGS:
            del self._mappings[next(iter(self._mappings))]
        return self._mappings[buffer_id]

    def _ask_for_memory(self, size: int) -> tuple[int, int]:
        try:
            reply, descriptor = self._ask(borrow=size)
        except OSError as error:
            raise MemoryError(str(error)) from None
        return reply["buffer_id"], descriptor

    def prepare(self, size: int) -> None:
        if self._loan is None:
            self._loan = size, self._mapper.submit(self._map, *self._ask_for_memory(size))

    def borrow(self, size: int) -> mmap.mmap:
        loan, self._loan = self._loan, None
        if loan is not None and (memory := loan[1].result()) and loan[0] >= size:
            return memory
        return self._map(*self._ask_for_memory(size))

    def keep(self, step: int, data_bytes: int, metadata_bytes: int, checkpoint: bool) -> None:
        sizes = {"data_bytes": data_bytes, "metadata_bytes": metadata_bytes}
        self.tell(filled={"step": step, "checkpoint": checkpoint, **sizes})
