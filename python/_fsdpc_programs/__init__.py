"""The commands that pip installs. They stand outside `fsdpc`, because importing PyTorch takes seconds."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from . import releases

_NATIVE = Path(__file__).resolve().parents[1] / "fsdpc" / "_prebuilt"


def run_native(*flags: str) -> None:
    """Becomes the program that has this command's name."""
    program = _NATIVE / "bin" / Path(sys.argv[0]).name
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(program, [str(program), *flags, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: cannot run {program}: {error.strerror}; install fsdpc again")


def run_compiler() -> None:
    try:
        torch = releases.find_torch()
        runtime = releases.find_runtime(_NATIVE / "lib" / "fsdpc", releases.version_in(torch))
    except ImportError as error:
        # Plans, objects and PTX need no runtime.
        run_native(f"--no-runtime={error}")
    else:
        run_native(*releases.linking_flags(runtime, torch))


def run_fsdpc() -> int:
    try:
        from fsdpc._cli.main import main
    except ImportError as error:
        sys.exit(f"fsdpc: error: {error}")
    return main()
