"""The operators that assemble complex tensors from real ones, and take them apart."""

from ingot.ir.graph import Value
from ingot.lower.complex_values import Complex, from_pairs, stored
from ingot.lower.lowering import Context, Table


def _complex(context: Context, real: Value, imag: Value) -> Complex:
    shape = context.result.shape
    return Complex(real, imag).map(lambda part: context.builder.broadcast(part, shape))


TABLE: Table = {
    "complex": _complex,
    "real prims::real": lambda context, z: z.real if isinstance(z, Complex) else z,
    "imag prims::imag": lambda context, z: z.imag,
    "view_as_real view_as_real_copy": lambda context, z: stored(context.builder, z),
    "view_as_complex view_as_complex_copy": lambda context, x: from_pairs(context.builder, x),
}
