"""Names the extra to install when a front end's library is missing."""

import sys
from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if sys.modules.get(module) is None and find_spec(module) is None:
            raise ModuleNotFoundError(
                f"this part of adamite needs {module}. Install adamite with its extra "
                f'"{extra}": in a clone, pip install ".[{extra}]"',
                name=module,
            )
