"""Gives each group a learning rate of its own, where several were given one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adamite.core.groups import Group


class SharedRates:
    """Schedulers fill a tensor in place, so with one for all, the last group's value would win.

    Later groups get a copy. It follows the user's tensor until something writes to the copy.
    """

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, int, Tensor]] = []

    def separate(self, group: Group, earlier: Sequence[Group]) -> None:
        rate = group["lr"]
        if not isinstance(rate, Tensor) or rate.requires_grad:
            return
        if any(other.get("lr") is rate for other in earlier):
            with torch.inference_mode(False):  # such tensors do not count writes
                group["lr"] = copy = rate.clone()
            self.copies.append((copy, copy._version, rate))

    def follow(self) -> None:
        self.copies = [each for each in self.copies if each[0]._version == each[1]]
        for copy, _, rate in self.copies:
            copy.data.copy_(rate)

    def __reduce__(self) -> tuple[object, ...]:
        self.follow()
        return _linked, ([(copy, rate) for copy, _, rate in self.copies],)


def _linked(pairs: Sequence[tuple[Tensor, Tensor]]) -> SharedRates:
    rates = SharedRates()
    rates.copies = [(copy, copy._version, rate) for copy, rate in pairs]
    return rates
