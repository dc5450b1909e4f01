"""Lets a process fork only between steps, so that the child has whole state and no held lock."""

import os
from threading import RLock
from time import sleep
from typing import Any
from weakref import ref

from numba.core.compiler_lock import global_compiler_lock

_locks: set[Any] = set()
_held: list[Any] = []
_forking = RLock()

waiting = False
"""Whether a thread wants to fork."""


def new_lock() -> Any:
    """A reentrant lock that a fork waits for."""
    lock = RLock()
    _locks.add(ref(lock, _locks.discard))
    return lock


def give_way() -> None:
    """Locks are not fair: a thread that steps in a loop would take its own again at once."""
    sleep(0.001)


def _before() -> None:
    global waiting
    _forking.acquire()
    waiting = True
    for lock in filter(None, (*(each() for each in _locks.copy()), global_compiler_lock)):
        lock.acquire()
        _held.append(lock)


def _after() -> None:
    global waiting
    while _held:
        _held.pop().release()
    waiting = False
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
