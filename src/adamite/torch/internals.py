"""Shortcuts through torch's private names. Where a name is gone, the slower way is taken."""

from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any


def _private(module: str, name: str, otherwise: Any) -> Any:
    try:
        return attrgetter(name)(import_module(module))
    except AttributeError, ImportError:
        return otherwise


def _yes(*_: object) -> bool:
    return True


global_pre_hooks = _private("torch.optim.optimizer", "_global_optimizer_pre_hooks", True)
global_post_hooks = _private("torch.optim.optimizer", "_global_optimizer_post_hooks", True)
profiling: Callable[[], bool] = _private("torch", "_C._autograd._profiler_enabled", _yes)
compiler_callback = _private("torch", "_C._dynamo.eval_frame.get_eval_frame_callback", _yes)
"""Gives None unless torch.compile may trace the next call."""

_dispatch_modes = _private("torch", "_C._len_torch_dispatch_stack", _yes)
_function_modes = _private("torch", "_C._len_torch_function_stack", _yes)
_transformed = _private("torch", "_C._are_functorch_transforms_active", _yes)
_proxy_mode = _private("torch.fx.experimental.proxy_tensor", "get_proxy_mode", _yes)
_active_modes = _private("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", None)
_tracing = _private("torch", "_C._is_tracing", _yes)


def is_intercepted() -> bool:
    """Whether a tracer, transform or dispatch mode must see each operation."""
    return bool(
        _dispatch_modes() or _transformed() or _tracing() or (_function_modes() and _proxy_mode())
    )


def is_traced() -> bool:
    """Whether operations are recorded or transformed, and not merely watched as by a counter."""
    if _dispatch_modes() and (not _active_modes or any(x.is_infra_mode() for x in _active_modes())):
        return True
    return bool(_transformed() or _tracing() or (_function_modes() and _proxy_mode()))
