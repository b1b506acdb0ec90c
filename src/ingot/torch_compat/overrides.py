"""Changes to PyTorch's tables that last for one trace."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from operator import floordiv
from typing import Any

import torch
from torch import _meta_registrations
from torch._decomp import decomposition_table
from torch._export.utils import (
    _check_valid_to_preserve,
    _special_op_to_preserve_cia,
)
from torch._ops import OpOverload
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.exported_program import _override_composite_implicit_decomp

from ingot.torch_compat.fast_paths import eager_fast_paths
from ingot.torch_compat.operators import COMPOSITE, aten
from ingot.torch_compat.resizing import whole_resizing
from ingot.torch_compat.view_writes import faithful_view_writes

_check: Callable[..., None] = torch._check


RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)


_CTC = (aten.ctc_loss.Tensor, aten.ctc_loss.IntList)


@contextlib.contextmanager
def own_shape_rules() -> Iterator[None]:
    """For a trace that keeps these operators whole, whose shapes PyTorch finds by running them.

    It would unroll a recurrent layer, which fixes its length, and read the lengths of a CTC loss.
    """
    with without_faulty_rules(), contextlib.ExitStack() as undo:
        for operator in RECURRENT:
            places: Any = (operator.py_kernels, COMPOSITE), (decomposition_table, operator)
            for table, key in places:
                shapes = functools.partial(_recurrent_shapes, table[key])
                undo.callback(table.__setitem__, key, table[key])
                table[key] = shapes
        for operator in _CTC:
            undo.callback(operator.py_kernels.pop, COMPOSITE)
            operator.py_kernels[COMPOSITE] = functools.partial(_ctc_shape, operator)
        for operator in (*RECURRENT, *_CTC):
            operator._dispatch_cache.clear()
            undo.callback(operator._dispatch_cache.clear)
        yield


@contextlib.contextmanager
def without_faulty_rules() -> Iterator[None]:
    """Mends where PyTorch's tracers would depart from eager before Ingot sees the graph."""
    autograd = torch._C.DispatchKey.Autograd
    with contextlib.ExitStack() as undo:
        undo.enter_context(eager_fast_paths())
        undo.enter_context(faithful_view_writes())
        undo.enter_context(whole_resizing())
        # That of PyTorch 2.11 would fix whether a pooled size is odd or even.
        if division := vars(_meta_registrations).get("div_rtn"):
            undo.callback(vars(_meta_registrations).update, div_rtn=division)
            vars(_meta_registrations).update(div_rtn=floordiv)
        for operator in (
            aten.multilabel_margin_loss_forward.default,
            aten.multi_margin_loss.default,
        ):
            if (rule := operator.py_kernels.pop(autograd, None)) is not None:
                operator._dispatch_cache.clear()
                undo.callback(operator._dispatch_cache.clear)
                undo.callback(operator.py_kernels.__setitem__, autograd, rule)
        dropout = aten.dropout.default
        for key in {autograd, COMPOSITE} & dropout.py_kernels.keys():
            undo.callback(dropout._dispatch_cache.clear)
            undo.callback(dropout.py_kernels.__setitem__, key, dropout.py_kernels[key])
            dropout.py_kernels[key] = functools.partial(_dropout, dropout.py_kernels[key])
        dropout._dispatch_cache.clear()
        yield


def _dropout(original: Callable[..., Any], x: Any, p: float, train: bool) -> Any:
    """When idle, eager's returns its input. A copy would hide a write from that."""
    return original(x, p, train) if train and p != 0 else x


def _ctc_shape(operator: OpOverload, scores: Any, *others: Any) -> Any:
    if not isinstance(scores, FakeTensor | functional_tensor.FunctionalTensor):
        return operator._op_dk(COMPOSITE, scores, *others)
    is_reduced = len(others) < 5 or others[4] != 0
    return scores.new_empty(() if is_reduced else scores.shape[1:-1])


def _recurrent_shapes(original: Callable[..., Any], *arguments: Any) -> Any:
    sequence, hidden, weights, _, layers, _, _, bidirectional, batch_first = arguments
    if not isinstance(sequence, FakeTensor | functional_tensor.FunctionalTensor):
        return original(*arguments)
    states = hidden if isinstance(hidden, list | tuple) else [hidden]
    steps = sequence.transpose(0, 1) if batch_first else sequence
    directions = 2 if bidirectional else 1
    _check(steps.shape[2] == weights[0].shape[1], lambda: "the input has the wrong width")
    for state in states:
        _check(state.shape[0] == layers * directions, lambda: "the state has wrong layers")
        _check(state.shape[1] == steps.shape[1], lambda: "the state has another batch size")
    output = steps.new_empty((*steps.shape[:2], directions * states[0].shape[2]))
    finals = (state.new_empty(state.shape) for state in states)
    return output.transpose(0, 1) if batch_first else output, *finals


@contextlib.contextmanager
def kept_whole(composites: Iterable[OpOverload]) -> Iterator[None]:
    """Keeps these and the recurrent layers whole in a trace by `aot_compile`, without gradients."""
    override: Any = _override_composite_implicit_decomp
    kept = dict.fromkeys((*composites, *RECURRENT, *_CTC), _special_op_to_preserve_cia)
    with own_shape_rules(), override(kept):
        yield


can_keep_whole: Callable[[OpOverload], bool] = _check_valid_to_preserve
