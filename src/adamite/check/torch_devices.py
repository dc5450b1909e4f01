"""torch's devices, where there is also torch.optim to compare with."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch

import adamite.torch
from adamite.check.cases import Case, Values
from adamite.check.devices import RATE, Device, describe_kernels, processor
from adamite.core.options import EngineName
from adamite.torch import trial
from adamite.torch.delegates import FUSED_ON
from adamite.torch.host import HOST

_BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]
_MODELS: dict[str, Sequence[tuple[int, ...]]] = {
    "2 transformer blocks": _BLOCK * 2,
    "192 LoRA tensors": [(8, 768), (768, 8)] * 96,
    "a network of 5k weights": [(48, 64), (48,), (32, 48), (32,), (10, 32), (10,)],
}
_ROUNDS, _SECONDS_A_ROUND = 5, 0.03


class TorchDevice(Device):
    def __init__(self, device: torch.device, engine: EngineName) -> None:
        super().__init__(engine)
        self._device, self.name = device, str(device)

    def hardware(self) -> str:
        if self._device.type == "cpu":
            return f"{processor()}, {torch.get_num_threads()} threads"
        name_of = getattr(torch.get_device_module(self._device), "get_device_name", None)
        return str(name_of(self._device)) if name_of else self._device.type

    def engine(self) -> str:
        if self._engine:
            return "portable, as you asked"
        if not (obstacle := trial.why_not_triton(self._device)):
            return "Triton kernels, each after a trial"
        if self._device.type == "cpu":
            return describe_kernels(bool(HOST.struct_layout()))
        return f"portable, as {obstacle}"

    def run(self, case: Case, weights: Values, gradients: Sequence[Values]) -> Values | None:
        options = case.options | {"state_bits": case.state_bits, "engine": self._engine}
        make = partial(getattr(adamite.torch, case.name), lr=RATE, **options)
        return _trained(make, weights, gradients, getattr(torch, case.dtype), self._device)

    def exact(self, case: Case, weights: Values, gradients: Sequence[Values]) -> Values:
        """torch's plain loop, where it has the step."""
        if not hasattr(torch.optim, case.name) or case.options.keys() & {
            "cautious",
            "max_grad_norm",
        }:
            return super().exact(case, weights, gradients)
        make = partial(getattr(torch.optim, case.name), lr=RATE, foreach=False, **case.options)
        return _trained(make, weights, gradients, torch.float64, torch.device("cpu"))

    def timings(self) -> Sequence[Callable[[], str]]:
        dtypes = torch.float32, torch.bfloat16
        return [partial(self._race, title, dtype) for dtype in dtypes for title in _MODELS]

    def _race(self, title: str, dtype: torch.dtype) -> str:
        makers: dict[str, Any] = {"ours": partial(adamite.torch.AdamW, engine=self._engine)}
        makers["default"] = torch.optim.AdamW
        if self._device.type in FUSED_ON:
            makers["fused"] = partial(torch.optim.AdamW, fused=True)
        steps: dict[str, Callable[[], None]] = {}
        for name, make in makers.items():
            weights = [
                torch.randn(shape, dtype=dtype, device=self._device) for shape in _MODELS[title]
            ]
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            steps[name] = make(weights).step
            self._time(steps[name])
        samples: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(_ROUNDS):
            for name, step in steps.items():
                start = perf_counter()
                while perf_counter() - start < _SECONDS_A_ROUND:
                    samples[name].append(self._time(step))
        ours = median(samples.pop("ours"))
        ratios = (f"{median(times) / ours:.2f}x torch's {name}" for name, times in samples.items())
        weights_are = str(dtype).removeprefix("torch.")
        return f"AdamW, {weights_are}, {title}: {ours * 1e3:.3g} ms, {', '.join(ratios)}"

    def _time(self, step: Callable[[], None]) -> float:
        start = perf_counter()
        step()
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return perf_counter() - start


def _trained(
    make: Callable[..., torch.optim.Optimizer],
    weights: Values,
    gradients: Sequence[Values],
    dtype: torch.dtype,
    device: torch.device,
) -> Values:
    def tensor(x: Any) -> torch.Tensor:
        return torch.from_numpy(x).to(dtype, copy=True).to(device)

    parameters = [*map(tensor, weights)]
    optimizer = make(parameters)
    for step in gradients:
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = tensor(gradient)
        optimizer.step()
    return [x.cpu().double().numpy() for x in parameters]


def torch_devices(engine: EngineName) -> Iterator[TorchDevice]:
    yield TorchDevice(torch.device("cpu"), engine)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            yield TorchDevice(torch.device(accelerator.type, index), engine)
