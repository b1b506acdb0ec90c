"""The dtypes in which torchvision's operators take coordinates."""

from ingot.ir.dtypes import FLOATS
from ingot.ir.graph import Value
from ingot.lower.lowering import DeclinedError


def demand_one_float_dtype(*tensors: Value) -> None:
    """In 16 bits torchvision rounds each step of a position, so it would read other pixels."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1 or not dtypes <= FLOATS:
        raise DeclinedError("its tensors must all be float32, or all float64; cast them")
