"""The function that XLA calls. It fills a copy of the CPU engine's tables, and runs them.

Offsets are those of jaxlib's xla/ffi/api/c_api.h, in words.
"""

from typing import Any

import numpy as np

from adamite.engines.cpu.native import (
    call,
    copy_bytes,
    fetch_add,
    helper,
    pointer,
    record,
    stack,
    struct,
    symbol,
    word,
)
from adamite.engines.cpu.tables import JOB

MAJOR, MINOR = 0, 3
REGISTRY = "adamite_xla_registry"

BUCKETS = 1024

GLOBALS = struct("symbols work help bad_api bad_call")
SYMBOL = struct("next key address")
TEMPLATE = struct(
    "key size argument_count most_threads words words_length pointers pointers_length "
    "symbols symbols_length buffers buffers_length traced traced_length counts counts_length"
)
"""The start of a template. Each list is at an offset in bytes, and names places among `words`.

`pointers` hold an offset from the first word, and `symbols` the key of some compiled code.
"""

BUFFER = struct("is_result index size offset word")
HEADER = struct("running api future")
"""The start of the scratch memory. The CPU engine's job follows it."""

_FRAME = struct(
    "size extension api context stage _a _b argument_count _c arguments "
    "_d _e result_count _f results _g _h attribute_count _i _j attributes future"
)
_XLA_BUFFER = struct("size extension dtype data rank dims")
_FRAME_SIZE, _BUFFER_SIZE, _HEADER_SIZE = _FRAME.itemsize - 8, _XLA_BUFFER.itemsize, HEADER.itemsize
_CREATE_ERROR, _SCHEDULE, _COUNT_THREADS, _CREATE_FUTURE, _SET_AVAILABLE = 6, 17, 18, 19, 20
_METADATA, _EXECUTE, _FLOAT64, _FAILED_PRECONDITION = 1, 3, 12, 9
EXTRA_ARGUMENTS = 3  # the count, the traced hyperparameters and the template
_TEMPLATE_SIZE = TEMPLATE.itemsize


@helper
def _ask(api: int, request: int, what: tuple[int, ...]) -> int:
    """Call XLA. `what` is the function, its struct's size, and three fields. Gives any error."""
    words = pointer(request, np.int64)
    words[0], words[1], words[2], words[3], words[4] = what[1], 0, what[2], what[3], what[4]
    return int(call(pointer(api, np.int64)[what[0]], (request,)))


@helper
def _buffer(table: int, index: int) -> Any:
    return record(pointer(table, np.int64)[index], _XLA_BUFFER, 0)


@helper
def _length(buffer: Any) -> int:
    length = 1
    for dim in range(buffer.rank):
        length *= pointer(buffer.dims, np.int64)[dim]
    return length


@helper
def _find(known: Any, key: int) -> int:
    """The address of a symbol, or zero."""
    place = pointer(known.symbols, np.int64)[key & (BUCKETS - 1)]
    while place != 0 and record(place, SYMBOL, 0).key != key:
        place = record(place, SYMBOL, 0).next
    return int(record(place, SYMBOL, 0).address) if place != 0 else 0


@helper
def _fill(frame: Any, known: Any, start: int, scratch: int) -> bool:
    """False if code is missing, or the buffers are not those that the template was made for."""
    template = record(start, TEMPLATE, 0)
    words, reals = pointer(scratch, np.int64), pointer(scratch, np.float64)
    copy_bytes(scratch, start + template.words, 8 * template.words_length)
    for i in range(template.pointers_length):
        words[word(start + template.pointers + 8 * i)] += scratch
    for i in range(template.symbols_length):
        place = word(start + template.symbols + 8 * i)
        words[place] = _find(known, words[place])
        if words[place] == 0:
            return False
    for i in range(template.buffers_length):
        wanted = record(start + template.buffers, BUFFER, i)
        buffer = _buffer(frame.results if wanted.is_result else frame.arguments, wanted.index)
        if _length(buffer) != wanted.size:
            return False
        words[wanted.word] = buffer.data + wanted.offset
    count, traced = _buffer(frame.arguments, np.int64(0)), _buffer(frame.arguments, np.int64(1))
    for i in range(template.counts_length):
        reals[word(start + template.counts + 8 * i)] = pointer(count.data, np.int32)[0]
    for i in range(template.traced_length):
        place = word(start + template.traced + 8 * i)
        if np.int32(traced.dtype) == _FLOAT64:
            reals[place] = pointer(traced.data, np.float64)[i]
        else:
            reals[place] = pointer(traced.data, np.float32)[i]
    return True


@helper
def _prepared(frame: Any, known: Any, scratch: Any) -> int:
    """Fill the call's tables from its template. Returns the threads worth using, or zero."""
    given = _buffer(frame.arguments, np.int64(EXTRA_ARGUMENTS - 1))
    template, size = record(given.data, TEMPLATE, 0), 4 * _length(given)
    if size < _TEMPLATE_SIZE or _find(known, template.key) == 0 or template.size != size:
        return 0
    if template.argument_count != frame.argument_count:
        return 0
    fits = _length(scratch) == 8 * template.words_length
    return (
        int(template.most_threads) if fits and _fill(frame, known, given.data, scratch.data) else 0
    )


def help_out(scratch: int) -> int:
    """One thread's part. The last to finish tells XLA, so none ever waits for a queued task."""
    header = record(scratch, HEADER, 0)
    call(record(symbol(REGISTRY), GLOBALS, 0).work, (scratch + _HEADER_SIZE,))
    if fetch_add(scratch, -1) == 1 and header.future != 0:
        _ask(header.api, stack(40), (_SET_AVAILABLE, 24, header.future, 0, 0))
    return 0


def handle(address: int) -> int:
    frame, known = record(address, _FRAME, 0), record(symbol(REGISTRY), GLOBALS, 0)
    if frame.extension != 0 and pointer(frame.extension, np.int32)[2] == _METADATA:
        metadata = pointer(pointer(frame.extension, np.int64)[3], np.int32)
        metadata[6], metadata[7], metadata[8] = MAJOR, MINOR, 0
        return 0

    api, request = frame.api, stack(48)
    unknown = (_CREATE_ERROR, 28, known.bad_api, _FAILED_PRECONDITION, 0)
    if pointer(api, np.int32)[8] != MAJOR or pointer(api, np.int32)[9] < MINOR:
        return _ask(api, request, unknown)
    if frame.size < _FRAME_SIZE or pointer(api, np.int64)[0] <= 8 * _SET_AVAILABLE:
        return _ask(api, request, unknown)
    if np.int32(frame.stage) != _EXECUTE:
        return 0
    scratch = threads = np.int64(0)
    if frame.argument_count >= EXTRA_ARGUMENTS and frame.result_count > 0:
        last = _buffer(frame.results, frame.result_count - 1)
        if last.size < _BUFFER_SIZE:
            return _ask(api, request, unknown)
        scratch = last.data
        threads = _prepared(frame, known, last)
    if threads == 0:
        return _ask(api, request, (_CREATE_ERROR, 28, known.bad_call, _FAILED_PRECONDITION, 0))

    header, answer = record(scratch, HEADER, 0), pointer(request, np.int64)
    if threads > 1:
        answer[5] = 1  # without a thread pool the question fails, and this stands
        _ask(api, request, (_COUNT_THREADS, 32, frame.context, request + 40, 0))
        threads = min(threads, answer[5])
    header.running, header.api = max(threads, 1), api
    record(scratch + _HEADER_SIZE, JOB, 0).threads = header.running
    if threads > 1 and _ask(api, request, (_CREATE_FUTURE, 24, np.int64(0), 0, 0)) == 0:
        frame.future = header.future = answer[2]
        for _ in range(threads - 1):
            if _ask(api, request, (_SCHEDULE, 40, frame.context, known.help, scratch)) != 0:
                fetch_add(scratch, -1)
    call(known.help, (scratch,))
    return 0
