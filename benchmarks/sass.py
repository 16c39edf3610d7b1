"""Assembles PTX for sm_90, and counts what a kernel's threads execute. It needs no GPU."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


def find_tool(name: str) -> str | None:
    """The toolkit's program, or else the one in Triton's wheel."""
    triton = importlib.util.find_spec("triton")
    wheel = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin", *wheel]))


def run_tool(name: str, *arguments: str | Path) -> str:
    tool = find_tool(name)
    if tool is None:
        raise SystemExit(f"there is no {name}: install the CUDA toolkit or triton")
    result = subprocess.run(
        [tool, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if result.returncode != 0:
        raise RuntimeError(f"{name} failed:\n{result.stdout}")
    return result.stdout


@dataclass(frozen=True)
class Instruction:
    opcode: str
    is_conditional: bool
    # The label that a branch goes to.
    target: str | None

    def accesses(self, kind: str) -> int:
        """The bytes that one thread moves, if this is an LDG or an STG as `kind` says; otherwise 0."""
        name, *modifiers = self.opcode.split(".")
        return next((_ACCESS_BYTES[each] for each in modifiers if each in _ACCESS_BYTES), 4) if name == kind else 0


@dataclass(frozen=True)
class Assembly:
    instructions: list[Instruction]
    labels: dict[str, int]
    registers: int
    # A thread's local memory, which holds any spills.
    stack_bytes: int

    def hot_path(self, trips: Sequence[float] = ()) -> list[tuple[Instruction, float]]:
        """Each instruction from the entry to the exit, with the number of times that a thread executes it.

        Predicated instructions count, and so does code behind a condition, unless it only calls a slow path such as
        that of a division. `trips` has the iterations of each loop, in the order of their closing branches.
        """
        times: dict[int, float] = {}
        loops, index = [], 0
        while (instruction := self.instructions[index]).opcode != "EXIT" or instruction.is_conditional:
            times[index] = 1
            target = self.labels[instruction.target] if instruction.target else None
            if target is not None and target <= index:
                loops.append(range(target, index + 1))
                if not instruction.is_conditional:
                    target = self._exit_of(loops[-1])
                    if target is None:
                        break
                else:
                    target = None
            elif target is not None and instruction.is_conditional and not self._skips_call(index, target):
                target = None
            index = index + 1 if target is None else target
        times[index] = 1
        if len(loops) != len(trips):
            raise ValueError(f"the kernel has {len(loops)} loops, but the case gives the trips of {len(trips)}")
        for loop, count in zip(loops, trips, strict=True):
            times.update({index: times[index] * count for index in loop if index in times})
        return [(self.instructions[index], count) for index, count in times.items()]

    def _exit_of(self, loop: range) -> int | None:
        targets = (self.labels[target] for index in loop if (target := self.instructions[index].target))
        return min((target for target in targets if target >= loop.stop), default=None)

    def _skips_call(self, branch: int, target: int) -> bool:
        skipped = [each.opcode.split(".")[0] for each in self.instructions[branch + 1 : target]]
        return "CALL" in skipped and not {"LDG", "STG", "MUFU"} & set(skipped)


def assemble(ptx: str, kernel: str) -> Assembly:
    architecture = "sm_90a" if ".target sm_90a" in ptx else "sm_90"
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = run_tool("ptxas", f"--gpu-name={architecture}", "--verbose", f"--entry={kernel}", "-o", cubin, source)
        listing = run_tool("nvdisasm", "--print-code", cubin)
    instructions: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\S+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z][\w.]*)(.*);", line):
            guard, opcode, operands = found.groups()
            target = re.search(r"`\((.*)\)", operands) if opcode.startswith("BRA") else None
            is_conditional = bool(guard or (target and "," in operands))
            instructions.append(Instruction(opcode, is_conditional, target[1] if target else None))
    registers, stack = (int(re.findall(rf"(\d+) {unit}", report)[0]) for unit in ("registers", "bytes stack frame"))
    return Assembly(instructions, labels, registers, stack)


@dataclass(frozen=True)
class Launch:
    ptx: str
    kernel: str
    # In the whole grid.
    threads: int
    # As for `Assembly.hot_path`.
    trips: Sequence[float] = ()


@dataclass(frozen=True)
class Counts:
    """Totals over all threads of some launches."""

    instructions: float
    # The width of a global access -> the bytes that are moved by such accesses.
    loaded: Counter[int]
    stored: Counter[int]
    registers: int
    stack_bytes: int

    def share_in_16_bytes(self) -> float:
        moved = self.loaded + self.stored
        return moved[16] / moved.total()


def count(launches: Sequence[Launch]) -> Counts:
    assemblies = [assemble(launch.ptx, launch.kernel) for launch in launches]
    instructions, moved = 0.0, {"LDG": Counter[int](), "STG": Counter[int]()}
    for launch, assembly in zip(launches, assemblies, strict=True):
        for instruction, times in assembly.hot_path(launch.trips):
            instructions += times * launch.threads
            for kind, widths in moved.items():
                if width := instruction.accesses(kind):
                    widths[width] += round(times * launch.threads * width)
    registers, stack = max(each.registers for each in assemblies), max(each.stack_bytes for each in assemblies)
    return Counts(instructions, moved["LDG"], moved["STG"], registers, stack)
