"""Everything outside the batch, the parameters and the buffers that a step reads or writes.

`watch` finds it while the step is traced, and `guards` tell when it has changed. `inputs` feeds numbers that keep
changing to one program. `rehearsal` refuses a step that depends on what an earlier step left behind, or on a draw.
"""
