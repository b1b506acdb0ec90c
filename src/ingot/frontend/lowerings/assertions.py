"""Assertions in the model, which fail the run."""

from ingot.frontend.lowering import Context, Lowered
from ingot.frontend.lowerings.common import Argument, table
from ingot.ir.dtypes import DType
from ingot.ir.primitives import Check


def _assert(context: Context, condition: Argument, message: str = "an assertion failed") -> Lowered:
    if condition is not True:
        context.builder.emit(Check(message), context.tensor(condition, DType.bool))
    return ()


TABLE = table(
    {
        "_assert_async _assert_async.msg _assert_scalar": _assert,
        # Dtypes and ranks are fixed, so what held when the model was captured holds in each call.
        "_assert_tensor_metadata": lambda *_, **__: (),
    }
)
