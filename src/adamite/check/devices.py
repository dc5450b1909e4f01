"""The places where adamite can step on this machine. NumPy's arrays count as one."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import llvmlite.binding as llvm
import numpy as np

import adamite
from adamite.check.cases import Case, Values
from adamite.core.options import EngineName
from adamite.numpy.host import HOST

RATE = 0.05


class Device(ABC):
    name: str

    def __init__(self, engine: EngineName) -> None:
        self._engine = engine

    @abstractmethod
    def hardware(self) -> str: ...

    @abstractmethod
    def engine(self) -> str:
        """Which engine steps here, and why."""

    @abstractmethod
    def run(self, case: Case, weights: Values, gradients: Sequence[Values]) -> Values | None:
        """The weights at the end. None if the device lacks their dtype."""

    def exact(self, case: Case, weights: Values, gradients: Sequence[Values]) -> Values:
        """The same run in float64, through none of the kernels."""
        return _in_numpy(
            case._replace(dtype="float64", state_bits=None), weights, gradients, "portable"
        )

    def timings(self) -> Sequence[Callable[[], str]]:
        """Functions that each give a line of the report."""
        return ()


def processor() -> str:
    features = llvm.get_host_cpu_features()
    vectors = [name for name in ("avx512f", "avx2", "neon") if features.get(name)]
    return ", ".join([platform.machine(), llvm.get_host_cpu_name(), *vectors[:1]])


def describe_kernels(reads_structs: bool) -> str:
    reading = "structs" if reads_structs else "public attributes, as the structs are unfamiliar"
    return f"Numba kernels, as the arrays are in host memory. They are read through {reading}"


class NumpyDevice(Device):
    name = "numpy"

    def hardware(self) -> str:
        return processor()

    def engine(self) -> str:
        return (
            "portable, as you asked"
            if self._engine
            else describe_kernels(bool(HOST.struct_layout()))
        )

    def run(self, case: Case, weights: Values, gradients: Sequence[Values]) -> Values | None:
        if case.dtype == "bfloat16":
            if not find_spec("ml_dtypes"):
                return None
            import ml_dtypes  # noqa: F401 (it teaches NumPy the name)
        return _in_numpy(case, weights, gradients, self._engine)


def _in_numpy(
    case: Case, weights: Values, gradients: Sequence[Values], engine: EngineName
) -> Values:
    arrays = [x.astype(case.dtype) for x in weights]
    options = case.options | {"lr": RATE, "state_bits": case.state_bits, "engine": engine}
    optimizer = getattr(adamite, case.name)(arrays, **options)
    for step in gradients:
        optimizer.step([x.astype(case.dtype) for x in step])
    return [x.astype(np.float64) for x in arrays]
