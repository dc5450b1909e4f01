"""Copies between the host and a device that wait for neither."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_IN_FLIGHT: deque[tuple[torch.Event, Tensor]] = deque()
_REPLAYED: list[object] = []


def capturing() -> bool:
    """Whether the current stream is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_replay(memory: object) -> None:
    """Keep what a graph that is being captured will read. Nothing tells us when a graph is gone."""
    if capturing():
        _REPLAYED.append(memory)


def _is_queued(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def _event(device: torch.device) -> torch.Event:
    """It is done when all that has been queued so far is."""
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event


def send(source: Tensor, target: Tensor) -> Tensor:
    """Copy from host memory in stream order. The source is free to change at once."""
    if target.is_cuda:
        # torch reuses a pinned buffer only once its copy has finished.
        staged = torch.empty_like(source, pin_memory=True).copy_(source)
        keep_for_replay(staged)
        return target.copy_(staged, non_blocking=True)
    if target.is_cpu or not _is_queued(target.device):
        return target.copy_(source)
    # MPS reads the source later, and does not keep it alive.
    target.copy_(staged := source.clone(), non_blocking=True)
    _IN_FLIGHT.append((_event(target.device), staged))
    for _ in range(2):
        if not (oldest := _IN_FLIGHT.popleft())[0].query():
            _IN_FLIGHT.appendleft(oldest)
        if not _IN_FLIGHT:
            break
    return target


def fetch(x: Tensor) -> Callable[[], Any]:
    """Start to read a tensor. The function gives its `tolist()`, or None until it has come."""
    queued = _is_queued(x.device)
    copy = x.to("cpu", non_blocking=queued, copy=True)
    if not queued:
        return copy.tolist
    done = _event(x.device)
    return lambda: copy.tolist() if done.query() else None
