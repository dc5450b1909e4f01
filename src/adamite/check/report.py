"""Runs the check, and prints it as text that can go into a bug report."""

import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from adamite.check.cases import Case, cases, error, problem
from adamite.check.devices import Device, NumpyDevice
from adamite.core.options import EngineName

_PACKAGES = "adamite", "numpy", "numba", "llvmlite", "torch", "triton"


def check(names: Sequence[str], engine: EngineName, timed: bool) -> bool:
    """True if every result is right. `names` choose among the devices."""
    found = {device.name: device for device in _devices(engine)}
    if unknown := [name for name in names if not any(_is_named(k, name) for k in found)]:
        raise LookupError(f"there is no device {unknown[0]!r}, only {', '.join(found)}")
    chosen = [x for k, x in found.items() if not names or any(_is_named(k, name) for name in names)]
    total = sum(len([*cases()]) + timed * len(device.timings()) for device in chosen)

    print(", ".join(_versions()))
    print(f"Python {platform.python_version()} on {platform.platform()}")
    with tqdm(total=total, unit="run", leave=False, disable=None) as bar:
        verdicts = [_check_device(device, timed, bar) for device in chosen]
    print("\nAll results are right." if all(verdicts) else "\nSome results are WRONG.")
    return all(verdicts)


def _devices(engine: EngineName) -> Iterator[Device]:
    yield NumpyDevice(engine)
    if find_spec("torch"):
        from adamite.check.torch_devices import torch_devices

        yield from torch_devices(engine)


def _is_named(device: str, name: str) -> bool:
    return name in (device, device.partition(":")[0])


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _check_device(device: Device, timed: bool, bar: Any) -> bool:
    bar.set_description(device.name)
    errors: dict[str, float] = {}
    faults = []
    for case in cases():
        try:
            if (share := _error_of(device, case)) is not None:
                kind = "float32" if case.limit < 0.01 else "the compact formats"
                errors[kind] = max(errors.get(kind, 0), share)
                if not share <= case.limit:
                    faults.append(f"WRONG: {case}: an error of {share:.2g}, past {case.limit:g}")
        except Exception as cause:
            faults.append(f"FAILED: {case}: {type(cause).__name__}: {cause}")
        bar.update()
    largest = ", ".join(f"{share:.1e} in {kind}" for kind, share in errors.items())
    # The engine comes after the runs, which have put its kernels on trial.
    lines = [
        f"Engine: {device.engine()}.",
        f"Largest error against float64: {largest or 'none ran'}.",
        *faults,
    ]
    bar.write("\n  ".join([f"\n{device.name} ({device.hardware()})", *lines]), sys.stdout)
    for timing in device.timings() if timed and not faults else ():
        bar.write(f"  {timing()}", sys.stdout)
        bar.update()
    return not faults


def _error_of(device: Device, case: Case) -> float | None:
    weights, gradients = problem()
    found = device.run(case, weights, gradients)
    return None if found is None else error(weights, found, device.exact(case, weights, gradients))
