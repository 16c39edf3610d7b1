"""Trains each model type, shrunk, for one step beside PyTorch. The exit status is 1 if one crashed or is wrong."""

import argparse
import atexit
import gc
import importlib
import logging
import os
import sys
import warnings
from pathlib import Path

from . import report
from .catalog import subjects_of
from .isolation import examine_isolated
from .subject import CRASHED, HOLDS, KINDS, WRONG


def parse_arguments():
    parser = argparse.ArgumentParser("python -m census", description=__doc__)
    add = parser.add_argument
    add("--kind", action="append", choices=KINDS, help="examine this kind; may be repeated (default: all)")
    add("--only", type=lambda text: set(text.split(",")), metavar="TYPE,...", help="examine only these model types")
    add("--pytorch-only", action="store_true", help="leave fsdpc out: a type holds if PyTorch can train it")
    add("--jobs", type=int, default=1, metavar="N", help="models examined at once, each on one thread")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="the time for one model")
    add("--json", type=Path, metavar="FILE", help="write the findings here after each model (default: --redo's file)")
    add("--traceback", action="store_true", help="print whole messages and tracebacks")
    add("--redo", type=Path, metavar="FILE", help="keep this earlier run's findings that hold, and examine the rest")
    return parser.parse_args()


def select(arguments, findings):
    subjects = [subject for kind in arguments.kind or KINDS for subject in subjects_of(kind)]
    if arguments.only:
        names = [{subject.name, subject.name.partition(":")[0]} for subject in subjects]
        if unknown := arguments.only.difference(*names):
            sys.exit(f"census: no such model type: {', '.join(sorted(unknown))}")
        subjects = [subject for subject, own in zip(subjects, names, strict=True) if own & arguments.only]
    held = {key for key, finding in findings.items() if finding.outcome == HOLDS}
    return [subject for subject in subjects if (subject.kind, subject.name) not in held]


def main():
    arguments = parse_arguments()
    # A forked child cannot use OpenMP's threads or CUDA once its parent has.
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # Here, because PyTorch reads those variables when it is imported.
    import torch

    from .examine import examine

    def examine_one(subject, on_built):
        # This rebuilds PyTorch's thread pool after the fork. Autograd's threads would race to do so, and can abort.
        torch.set_num_threads(1)
        return examine(subject, arguments.pytorch_only, on_built)

    findings = {(each.kind, each.name): each for each in report.load(arguments.redo)} if arguments.redo else {}
    subjects = select(arguments, findings)
    if not arguments.pytorch_only:
        importlib.import_module("warm_up")
    # Otherwise each child's first collection would copy all of this process's pages.
    gc.freeze()
    atexit.register(gc.unfreeze)

    for finding in examine_isolated(examine_one, subjects, arguments.jobs, arguments.timeout):
        findings[finding.kind, finding.name] = finding
        print(report.line(finding), flush=True)
        if arguments.traceback and finding.outcome != HOLDS:
            print(finding.traceback or finding.message, flush=True)
        if path := arguments.json or arguments.redo:
            report.save(findings.values(), path)
    print(f"\n{report.table(findings.values())}")
    return int(any(finding.outcome in (CRASHED, WRONG) for finding in findings.values()))


if __name__ == "__main__":
    sys.exit(main())
