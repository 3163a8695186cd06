"""Makes Triton's interpreter agree with a GPU where it otherwise would not."""

import numpy as np
import torch


def mend_interpreter():
    try:
        import triton.language as tl
        from triton.runtime import interpreter
    except ImportError:
        return
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    patch_tensor, create_dot, cast = (
        interpreter._patch_lang_tensor,
        builder.create_dot,
        builder.cast_impl,
    )

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def patch_with_loop_bounds(tensor, scope):
        # NumPy 2.4 refuses int() of a one-element array, which is how run-time bounds are held.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def dot_on_values(self, a, b, *rest):
        # bf16 is held as uint16, and would be multiplied as such.
        return create_dot(self, widen(a), widen(b), *rest)

    def cast_to_nearest(self, source, target):
        # The interpreter's own conversion to bf16 truncates.
        if target.scalar != tl.bfloat16 or source.dtype.scalar == tl.bfloat16:
            return cast(self, widen(source) if target.scalar != tl.bfloat16 else source, target)
        rounded = torch.tensor(source.data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def narrow_to_nearest(self, source, target, rounding):
        # Its conversion to e4m3 drops the carry when it rounds up to a power of two, and its
        # conversion from e4m3 does not know NaN.
        if source.dtype.scalar == tl.float8e4nv:
            values = torch.tensor(source.data).view(torch.float8_e4m3fn).float().numpy()
            return cast_to_nearest(self, handle(values, tl.float32), target)
        if target.scalar != tl.float8e4nv:
            return narrow(self, source, target, rounding)
        rounded = torch.tensor(source.data).to(torch.float8_e4m3fn)
        return handle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)

    def multiply_values(self, a, b):
        if a.dtype.scalar != tl.bfloat16:
            return multiply(self, a, b)
        return cast_to_nearest(self, multiply(self, widen(a), widen(b)), tl.bfloat16)

    multiply, builder.create_fmul = builder.create_fmul, multiply_values
    narrow, builder.create_fp_to_fp = builder.create_fp_to_fp, narrow_to_nearest
    interpreter._patch_lang_tensor = patch_with_loop_bounds
    builder.create_dot, builder.cast_impl = dot_on_values, cast_to_nearest
