"""Finds the few gradients among many parameters, without asking Python for each that is None."""

import ctypes
from functools import cache

import numpy as np
import torch
from torch import Tensor

from adamite.engines.cpu.native import (
    address_of,
    c_address,
    call,
    compiled,
    prefetch,
    record,
    struct,
    word,
)
from adamite.snapshots.layouts import TYPE, Layout, Unfamiliar, expect, offset_of, words
from adamite.snapshots.objects import list_item, list_size
from adamite.torch.host import HOST, gradients_of

WORTH_IT = 256
"""How many gradients have to be absent."""

_API = struct("tensor parameter to_impl to_autograd to_gradient undefined name get set")
_NAME = "grad"
_AHEAD = 8


def few_gradients_of(parameters: list[Tensor]) -> list[Tensor | None]:
    """As `gradients_of`."""
    if (layout := HOST.struct_layout()) is None or (api := _api(layout)) is None:
        return gradients_of(parameters)
    gradients: list[Tensor | None] = [None] * len(parameters)
    compiled(_gather).call_holding_gil(address_of(api), id(parameters), id(gradients))
    return gradients


@cache
def _api(layout: Layout) -> np.ndarray | None:
    """A tensor points at its storage, and next at its autograd record, which has the gradient."""
    try:
        with torch.inference_mode(False):
            sample, gradient = torch.empty(3, device="cpu"), torch.empty(3, device="cpu")
        to_autograd = layout.to_storage + 8
        expect(words(sample._cdata + to_autograd, 1) == [0], "a field has moved")
        sample.grad = gradient
        (autograd,) = words(sample._cdata + to_autograd, 1)
        expect(autograd > 2**16, "a field has moved")
        to_gradient = offset_of(autograd, gradient._cdata, 8)
        sample.grad = None
        (undefined,) = words(autograd + to_gradient, 1)
        expect(undefined != gradient._cdata, "a field has moved")
    except Unfamiliar:
        return None
    kinds = id(layout.array_type), id(layout.parameter_type)
    functions = map(c_address, (ctypes.pythonapi.PyObject_GetAttr, ctypes.pythonapi.PyList_SetItem))
    fields = *kinds, layout.to_impl, to_autograd, to_gradient, undefined, id(_NAME), *functions
    return np.array([fields], _API)


def _gather(address: int, parameters: int, gradients: int) -> int:
    api, count = record(address, _API, 0), list_size(parameters)
    for index in range(count):
        if index + 3 * _AHEAD < count:
            prefetch(list_item(parameters, index + 3 * _AHEAD))
            later, sooner = (
                list_item(parameters, index + 2 * _AHEAD),
                list_item(parameters, index + _AHEAD),
            )
            if word(later + TYPE) == api.parameter:
                prefetch(word(later + api.to_impl) + api.to_autograd)
            if word(sooner + TYPE) == api.parameter:
                prefetch(word(word(sooner + api.to_impl) + api.to_autograd) + api.to_gradient)
        parameter = list_item(parameters, index)
        if word(parameter + TYPE) == api.tensor or word(parameter + TYPE) == api.parameter:
            autograd = word(word(parameter + api.to_impl) + api.to_autograd)
            if autograd == 0 or word(autograd + api.to_gradient) == api.undefined:
                continue
        gradient = call(api.get, (parameter, api.name))
        if gradient == 0:
            return 0  # ctypes raises the error
        call(api.set, (gradients, index, gradient))
    return 0
