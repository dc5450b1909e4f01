"""`python -m adamite`."""

import argparse
import sys
from collections.abc import Sequence

from adamite.check.report import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m adamite")
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "test and time adamite on this machine's devices"
    checking = commands.add_parser("check", help=summary, description=summary)
    checking.add_argument("devices", nargs="*", help="such as numpy, cpu or cuda:1 (default: all)")
    checking.add_argument("--engine", choices=["portable"], help="in place of the usual choice")
    checking.add_argument("--no-timings", dest="timed", action="store_false")
    chosen = parser.parse_args(arguments)
    try:
        return 0 if check(chosen.devices, chosen.engine, chosen.timed) else 1
    except LookupError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
