"""Threads that sleep in compiled code, so that waking and joining them never takes the GIL.

A whole run is one native call. So an interrupt cannot leave a thread writing to freed memory.
"""

import ctypes
import os
from threading import Lock

import numpy as np

from adamite.engines.cpu.native import (
    address_of,
    c_address,
    call,
    compiled,
    exchange,
    keep_for_ever,
    offset_of,
    record,
    struct,
)

_SLOT = struct("busy offered called function argument wake done acquire release")
"""One thread. Whoever swaps `offered` back to zero decides whether it works or stays out."""

_OFFERED, _CALLED = offset_of(_SLOT, "offered"), offset_of(_SLOT, "called")
_SLOT_BYTES = _SLOT.itemsize
_TRIES_BEFORE_SLEEP = 20_000


def _api(name: str, *arguments: int) -> int:
    """Call Python's C API, whose threads and locks are portable."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return int(kind((name, ctypes.pythonapi))(*arguments))


def _held_lock() -> int:
    if not (lock := _api("PyThread_allocate_lock")):
        raise MemoryError
    _api("PyThread_acquire_lock", lock, 1)
    return lock


class Pool:
    def __init__(self) -> None:
        self._slots, self._count = np.zeros(os.cpu_count() or 1, _SLOT), 0
        self._slots["acquire"] = c_address(ctypes.pythonapi.PyThread_acquire_lock)
        self._slots["release"] = c_address(ctypes.pythonapi.PyThread_release_lock)
        keep_for_ever(self._slots)
        self._address, self._growing = address_of(self._slots), Lock()
        self._run = compiled(_run).call

    def run(self, function: int, argument: int, helpers: int) -> None:
        """Call `function` here, and on as many of `helpers` other threads as wake in time."""
        if self._count < (helpers := min(helpers, len(self._slots))):
            self._grow(helpers)
        self._run(self._address, helpers, function, argument)

    def _grow(self, count: int) -> None:
        serve = compiled(_serve).address
        with self._growing:
            for index in range(self._count, count):
                self._slots["wake"][index], self._slots["done"][index] = _held_lock(), _held_lock()
                self._count += 1
                # If it does not start, it never takes up an offer.
                _api("PyThread_start_new_thread", serve, self._address + index * _SLOT_BYTES)


def _serve(address: int) -> int:
    slot = record(address, _SLOT, 0)
    while slot.wake != 0:
        call(slot.acquire, (slot.wake, 1))
        exchange(address + _CALLED, 0)
        if exchange(address + _OFFERED, 0) != 0:
            call(slot.function, (slot.argument,))
            call(slot.release, (slot.done,))
    return 0


def _run(slots: int, count: int, function: int, argument: int) -> int:
    if exchange(slots, 1) != 0:  # another caller has the pool
        return call(function, (argument,))
    for address in range(slots, slots + count * _SLOT_BYTES, _SLOT_BYTES):
        slot = record(address, _SLOT, 0)
        slot.function, slot.argument = function, argument
        exchange(address + _OFFERED, 1)
        if exchange(address + _CALLED, 1) == 0:
            call(slot.release, (slot.wake,))
    call(function, (argument,))
    for address in range(slots, slots + count * _SLOT_BYTES, _SLOT_BYTES):
        slot, tries = record(address, _SLOT, 0), 0
        if exchange(address + _OFFERED, 0) == 0:
            # It is on its last batch, which mostly ends sooner than this thread could wake.
            while not np.int32(call(slot.acquire, (slot.done, tries // _TRIES_BEFORE_SLEEP))):
                tries += 1
    exchange(slots, 0)
    return 0
