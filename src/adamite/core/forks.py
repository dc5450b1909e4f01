"""Lets a process fork only between steps, so that the child has whole state and no held lock."""

import os
from threading import Lock, RLock
from time import sleep
from typing import Any
from weakref import WeakSet

from numba.core.compiler_lock import global_compiler_lock

_locks: WeakSet[Any] = WeakSet()
_registry = Lock()
_held: list[Any] = []

waiting = False
"""Whether a thread wants to fork."""


def new_lock() -> Any:
    """A reentrant lock that a fork waits for."""
    lock = RLock()
    with _registry:
        _locks.add(lock)
    return lock


def give_way() -> None:
    """Locks are not fair: a thread that steps in a loop would take its own again at once."""
    sleep(0.001)


def _before() -> None:
    global waiting
    _registry.acquire()
    waiting = True
    for lock in (*_locks, global_compiler_lock):
        lock.acquire()
        _held.append(lock)


def _after() -> None:
    global waiting
    while _held:
        _held.pop().release()
    waiting = False
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
