"""`python -m adamite`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from adamite import __version__
from adamite.check.report import check


def _check(chosen: argparse.Namespace) -> int:
    return 0 if check(chosen.devices, chosen.engine, chosen.timed) else 1


def _convert(chosen: argparse.Namespace) -> int:
    from adamite.torch.files import convert_file

    paths, bits = (chosen.source, chosen.target), None if chosen.to == "torch" else int(chosen.to)
    count = convert_file(*paths, bits, chosen.optimizer)
    before, after = (f"{path} ({path.stat().st_size / 1e6:,.1f} MB)" for path in paths)
    print(f"Converted {count} optimizer{'s' * (count > 1)} from {before} to {after}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m adamite")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    summary = "test and time adamite on this machine's devices"
    checking = commands.add_parser("check", help=summary, description=summary)
    checking.add_argument("devices", nargs="*", help="such as numpy, cpu or cuda:1 (default: all)")
    checking.add_argument("--engine", choices=["portable"], help="in place of the usual choice")
    checking.add_argument("--no-timings", dest="timed", action="store_false")
    checking.set_defaults(run=_check, refusals=(LookupError,))

    summary = "put the optimizer state in a file of torch.save into another form"
    converting = commands.add_parser("convert", help=summary, description=summary)
    converting.add_argument("source", type=Path)
    converting.add_argument("target", type=Path, help="a new file")
    forms = ["torch", "32", "16", "8", "4"]
    converting.add_argument("--to", choices=forms, required=True, help="torch.optim's, or a width")
    converting.add_argument("--optimizer", help="its class, such as AdamW, if that is in doubt")
    converting.set_defaults(run=_convert, refusals=(OSError, ImportError, TypeError, ValueError))

    chosen = parser.parse_args(arguments)
    try:
        return chosen.run(chosen)
    except chosen.refusals as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
