"""Traces an optimizer's own `step()`, and writes it as declared state and rules.

`run` calls it once, on stand-ins for tensors (`tensors`, `modes`) and numbers (`scalars`) that build `nodes`. `paths`
repeats that for each way through its branches, `merge` and `rules` join the results, and `writer` spells them.
`tracer` is the entry, and tells when a trace has gone stale.
"""
