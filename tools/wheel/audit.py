"""Has auditwheel confirm that a wheel needs nothing but what manylinux and PyTorch provide."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from .native import PLATFORM

# PyTorch's wheel has these. The runtime's own libraries find each other by name too.
_PROVIDED = ("libc10*.so", "libtorch_*.so", "libgomp.so.1", "libfsdpc_runtime.so")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    with tempfile.TemporaryDirectory() as folder:
        options = f"--plat={PLATFORM}", "--only-plat", "--patcher=none", *(f"--exclude={name}" for name in _PROVIDED)
        status = subprocess.run(
            [sys.executable, "-m", "auditwheel", "repair", *options, "-w", folder, wheel]
        ).returncode
    if status != 0:
        sys.exit(f"{wheel} does not keep to {PLATFORM}")
    print(f"{wheel} keeps to {PLATFORM} ({wheel.stat().st_size / 2**20:.0f} MiB)")


if __name__ == "__main__":
    main()
