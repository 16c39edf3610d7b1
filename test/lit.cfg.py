import os
from pathlib import Path

import lit.formats

tests = Path(__file__).resolve().parent
build = tests.parent / "build"

config.name = "fsdpc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs", "formats", "planner", "python", "runtime"]
config.test_source_root = str(tests)
config.test_exec_root = str(build / "lit")
config.environment["PATH"] = os.pathsep.join([str(build / "bin"), "/usr/lib/llvm-22/bin", os.environ["PATH"]])
for model in (tests / "passes" / "Inputs").glob("*.mlir"):
    config.substitutions.append(("%" + model.stem.replace("-", "_"), f"'{model}'"))
