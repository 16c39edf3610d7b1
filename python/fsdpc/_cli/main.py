"""Reads the command line of `fsdpc`, and turns its errors into messages."""

from __future__ import annotations

import argparse
import signal

from .._frontends.signals import SIGNAL_STATUS
from .._support.install import __version__
from ..errors import Error
from . import bundle, calibrate, doctor, finetune, ranks


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="fsdpc",
        description="Fully sharded training, compiled.",
        epilog="example: fsdpc finetune distilbert/distilgpt2 --data notes.txt",
    )
    parser.add_argument("--version", action="version", version=f"fsdpc {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (finetune, doctor, calibrate, bundle):
        command.declare(commands.add_parser(command.NAME, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args()
    ranks.keep_to_loopback()
    try:
        return int(options.run(options))
    except (Error, OSError) as error:
        ranks.report(str(error))
        return 1
    except KeyboardInterrupt:
        return SIGNAL_STATUS + signal.SIGINT
