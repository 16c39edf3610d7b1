"""Findings as lines, as a table and as JSON."""

import dataclasses
import json
import re
from collections import Counter

from .subject import HOLDS, KINDS, NOT_BUILT, OUTCOMES, REFUSED, Finding


def line(finding):
    message = re.sub(r"\S*site-packages/", "", finding.message.partition("\n")[0])[:240]
    if finding.outcome == REFUSED and not finding.names_line:
        message = f"[names no line] {message}"
    if finding.outcome == REFUSED and not finding.names_remedy:
        message = f"[names no remedy] {message}"
    return f"{finding.kind:10} {finding.name:34} {finding.outcome:9} {finding.seconds:5.1f}s {message}".rstrip()


def share_that_holds(findings):
    """Types that PyTorch cannot train are outside the share."""
    built = [finding for finding in findings if finding.outcome != NOT_BUILT]
    return sum(finding.outcome == HOLDS for finding in built) / max(len(built), 1)


def table(findings):
    rows = [("kind", *OUTCOMES, "share", "seconds")]
    for kind in (*KINDS, "all"):
        if own := [finding for finding in findings if kind in (finding.kind, "all")]:
            counts = Counter(finding.outcome for finding in own)
            seconds = round(sum(finding.seconds for finding in own))
            rows.append((kind, *(counts[outcome] for outcome in OUTCOMES), f"{share_that_holds(own):.1%}", seconds))
    return "\n".join(f"{kind:10}" + "".join(f"{cell:>11}" for cell in cells) for kind, *cells in rows)


def save(findings, path):
    records = [{**dataclasses.asdict(finding), "names_line": finding.names_line} for finding in findings]
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(records, indent=1))
    partial.replace(path)


def load(path):
    names = [field.name for field in dataclasses.fields(Finding)]
    return [Finding(*(record[name] for name in names)) for record in json.loads(path.read_text())]
