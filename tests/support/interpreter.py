"""Makes Triton's interpreter agree with a GPU where it otherwise would not, and spares it work
that changes no result."""

import dataclasses

import numpy as np
import torch


def mend_interpreter():
    try:
        import triton.language as tl
        from triton.runtime import interpreter
    except ImportError:
        return
    _skip_idle_work(interpreter)
    _remember_types(tl, interpreter)
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    patch_tensor, create_dot, cast = (
        interpreter._patch_lang_tensor,
        builder.create_dot,
        builder.cast_impl,
    )

    e4m3s = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e4b8: torch.float8_e4m3fnuz}

    def from_e4m3(x):
        return handle(torch.tensor(x.data).view(e4m3s[x.dtype.scalar]).float().numpy(), tl.float32)

    def widen(x):
        if x.dtype.scalar == tl.float8e4b8:  # it takes fnuz for a format with infinities
            return from_e4m3(x)
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def patch_with_loop_bounds(tensor, scope):
        # NumPy 2.4 refuses int() of a one-element array, which is how run-time bounds are held.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_with_fnuz(lang, scope):
        patch_core(lang, scope)
        to_ir = lang.dtype.to_ir
        scope.set_attr(lang.dtype, "to_ir", lambda t, b: t if t.is_fp8e4b8() else to_ir(t, b))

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
        if source.dtype.scalar in e4m3s:
            return cast_to_nearest(self, from_e4m3(source), target)
        if target.scalar not in e4m3s:
            return narrow(self, source, target, rounding)
        rounded = torch.tensor(source.data).to(e4m3s[target.scalar])
        return handle(rounded.view(torch.uint8).numpy(), target.scalar)

    def compare_to_booleans(self, a, b, operate):
        # It labels a comparison with its operands' type, so a scalar one is broadcast as integers,
        # which Triton 3.9 refuses as a mask. The compiler's comparisons are int1.
        result = binary_op(self, a, b, operate)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    def on_values(operate):
        def mended(self, a, b):
            if a.dtype.scalar != tl.bfloat16:
                return operate(self, a, b)
            return cast_to_nearest(self, operate(self, widen(a), widen(b)), tl.bfloat16)

        return mended

    builder.create_fmul, builder.create_fsub = map(
        on_values, (builder.create_fmul, builder.create_fsub)
    )
    binary_op, builder.binary_op = builder.binary_op, compare_to_booleans
    narrow, builder.create_fp_to_fp = builder.create_fp_to_fp, narrow_to_nearest
    patch_core, interpreter._patch_lang_core = interpreter._patch_lang_core, patch_with_fnuz
    interpreter._patch_lang_tensor = patch_with_loop_bounds
    builder.create_dot, builder.cast_impl = dot_on_values, cast_to_nearest


def _skip_idle_work(interpreter):
    # It tests every integer sum and product for overflow, and reads the answer only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of triton.language again for each call of a jitted function, even tl.sum.
    # What it patches depends on the function's module alone, and stays until the launch ends.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_unpatched(self, /, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_unpatched


def _remember_types(tl, interpreter):
    """Half of its time goes on deriving the same few types and shapes again for each operation."""
    new_block_type, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    get_np_dtype = interpreter._get_np_dtype
    block_types, tensors, np_dtypes = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = str(element_ty), *[getattr(size, "value", size) for size in shape]
        if key not in block_types:
            new_block_type(self, element_ty, shape)
            block_types[key] = vars(self)
        self.__dict__ = block_types[key]

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = dict(tensors[type.name], handle=handle)

    def np_dtype(type):
        if type.name not in np_dtypes:
            np_dtypes[type.name] = get_np_dtype(type)
        return np_dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    interpreter._get_np_dtype = np_dtype
