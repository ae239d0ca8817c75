"""Sends launches to Triton's interpreter, and mends two of its defects.

`TRITON_INTERPRET` works only if set before anything imports Triton, which no test can ensure.
"""

from functools import cache

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter


def interpret(patch):
    interpreted = cache(interpreter.InterpretedFunction)
    patch.setattr(
        triton.JITFunction, "run", lambda self, *a, **k: interpreted(self.fn).run(*a, **k)
    )
    patch.setattr(
        triton.JITFunction, "__call__", lambda self, *a, **k: interpreted(self.fn)(*a, **k)
    )
    mend_loop_bounds(patch)
    mend_bfloat16_dot(patch)


def mend_loop_bounds(patch):
    """Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def mend_bfloat16_dot(patch):
    """The interpreter holds bfloat16 as 16-bit integers, and would multiply those."""
    original = interpreter.InterpreterBuilder.create_dot

    def widen(operand):
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        bits = operand.data.astype(np.uint32) << 16
        return interpreter.TensorHandle(bits.view(np.float32), tl.float32)

    def dot(self, left, right, *rest):
        return original(self, widen(left), widen(right), *rest)

    patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
