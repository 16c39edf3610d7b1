"""The hook through which hatchling, and so pip, builds the compiler and the runtimes."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("fsdpc has no editable install. In a checkout, run tools/dev build")
        # Hatchling loads this file by its path, outside any package.
        sys.path.insert(0, self.root)
        from tools.wheel.native import PLATFORM, build_native

        self._temporary = tempfile.TemporaryDirectory(prefix="fsdpc-")
        work = Path(os.environ.get("FSDPC_WHEEL_DIR") or self._temporary.name).absolute()
        try:
            native = build_native(Path(self.root), work, os.environ.get("FSDPC_TORCH", ""))
        except subprocess.CalledProcessError as error:
            sys.exit(f"fsdpc could not be built: {Path(error.cmd[0]).name} failed, for the reason above")
        build_data["force_include"][str(native)] = "fsdpc/_prebuilt"
        # Python reaches the runtime through ctypes, so one wheel serves every version.
        build_data.update(pure_python=False, tag=f"py3-none-{PLATFORM}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary.cleanup()
