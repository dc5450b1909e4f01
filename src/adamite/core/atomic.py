"""Makes several changes as one."""

from collections import deque
from collections.abc import Callable, MutableMapping
from functools import partial
from operator import call
from typing import Any


def replace_state(
    state: MutableMapping[Any, Any], new: dict[Any, Any], *also: Callable[[], object]
) -> None:
    """Give `state` new contents, and make the other calls, which must be to built-in functions.

    An interrupt arrives only between Python's bytecodes, and none runs until all is done. The
    mapping changes in place, as wrappers such as Lightning's forward only reads.
    """
    old = dict(state)  # freeing it could run Python code
    changes: list[Any] = [state.clear, partial(state.update, new), *also]
    deque(map(call, changes), maxlen=0)
    del old
