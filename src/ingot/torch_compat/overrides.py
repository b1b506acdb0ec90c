"""Overrides of PyTorch's kernels and decompositions, which last for one trace."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import floordiv, truediv
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._decomp import decomposition_table, decompositions
from torch._export.utils import _check_valid_to_preserve, _special_op_to_preserve_cia
from torch._ops import OpOverload
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ingot.torch_compat.checkpoints import without_replayed_draws
from ingot.torch_compat.conversions import idle_conversions
from ingot.torch_compat.ctc import CTC, traceable_ctc
from ingot.torch_compat.data_free import data_free_formulas
from ingot.torch_compat.data_guards import answering_about_data_sizes
from ingot.torch_compat.fast_paths import eager_fast_paths
from ingot.torch_compat.linear_algebra import linear_algebra_rules
from ingot.torch_compat.operators import AUTOGRAD, COMPOSITE, aten
from ingot.torch_compat.patches import Patches
from ingot.torch_compat.recurrent_layers import (
    RECURRENT,
    differentiable_loops,
    needs_more_than_shapes,
)
from ingot.torch_compat.refusals import refusal
from ingot.torch_compat.resizing import whole_resizing
from ingot.torch_compat.rounded_checks import keeping_rounded_checks
from ingot.torch_compat.sparse import SparseProducts
from ingot.torch_compat.tracers import is_traced_below_autograd
from ingot.torch_compat.view_writes import faithful_view_writes
from ingot.torch_compat.vision import any_number_of_boxes
from ingot.torch_compat.zero_tangents import symbolic_zero_tangents

_check: Callable[..., None] = torch._check

PACKED_RECURRENT = (aten.gru.data, aten.lstm.data, aten.rnn_tanh.data, aten.rnn_relu.data)
_MARGIN_LOSSES = (aten.multilabel_margin_loss_forward.default, aten.multi_margin_loss.default)


@contextlib.contextmanager
def own_shape_rules(data_sizes: bool = True) -> Iterator[None]:
    """Gives shape rules to the operators whose shapes PyTorch finds by running them. All versions.

    PyTorch would unroll a recurrent layer, which fixes its length, and read a CTC loss's lengths.
    `data_sizes` adds what sizes from data need. The JIT traces without it.
    """
    with without_faulty_rules(), Patches() as patch:
        if data_sizes:
            patch.enter_context(answering_about_data_sizes())
            patch.enter_context(SparseProducts())
            patch.enter_context(idle_conversions())
            patch.enter_context(keeping_rounded_checks())
            patch.enter_context(without_replayed_draws())
        for operator in (*RECURRENT, *PACKED_RECURRENT) if data_sizes else RECURRENT:
            shapes = _recurrent_shapes if operator in RECURRENT else _packed_shapes
            kernel, rule = operator.py_kernels[COMPOSITE], decomposition_table[operator]
            patch.kernel(operator, COMPOSITE, functools.partial(shapes, kernel))
            patch.entry(decomposition_table, operator, functools.partial(shapes, rule))
        patch.enter_context(traceable_ctc(always=True))
        yield


@contextlib.contextmanager
def without_faulty_rules() -> Iterator[None]:
    """Patches the places where PyTorch's tracers depart from eager before Ingot sees the graph."""
    with eager_fast_paths(), faithful_view_writes(), whole_resizing(), Patches() as patch:
        patch.enter_context(any_number_of_boxes())
        patch.enter_context(linear_algebra_rules())
        patch.enter_context(traceable_ctc())
        patch.enter_context(data_free_formulas())
        patch.enter_context(differentiable_loops())
        patch.enter_context(symbolic_zero_tangents())
        # All versions: the fused optimizers cannot be functionalized. Ingot fuses the plain ones.
        for name in ("adam", "sgd"):
            functions = vars(sys.modules[f"torch.optim.{name}"])
            patch.entry(functions, f"_fused_{name}", functions[f"_single_tensor_{name}"])
        # 2.11, but not 2.13: `div_rtn` guards on whether a pooled size is odd or even.
        patch.entry(vars(_meta_registrations), "div_rtn", floordiv)
        # All versions: a check on a ratio of sizes is built with SymPy's division, which fails.
        divide = staticmethod(truediv)
        patch.enter_context(mock.patch.object(PythonReferenceAnalysis, "int_truediv", divide))
        # All versions: a trace would decompose these by rules that differ from eager's kernels.
        for operator in _MARGIN_LOSSES:
            patch.kernel(operator, AUTOGRAD, None)
        # All versions: the rule for recurrent layers leaves out the dropout between them.
        rules = vars(decompositions)
        patch.entry(rules, "_rnn_helper", functools.partial(_with_dropout, rules["_rnn_helper"]))
        # Before 2.14: inactive dropout copies its input, which hides a write to the result.
        dropout = aten.dropout.default
        for key in {AUTOGRAD, COMPOSITE} & dropout.py_kernels.keys():
            patch.kernel(dropout, key, functools.partial(_dropout, dropout.py_kernels[key]))
        yield


def _dropout(original: Callable[..., Any], x: Any, p: float, train: bool) -> Any:
    return original(x, p, train) if train and p != 0 else x


def _with_dropout(original: Callable[..., Any], x: Any, *arguments: Any) -> Any:
    """Runs a stack of recurrent layers one layer at a time, to put the dropout in."""
    hidden, weights, has_biases, layers, p, train, bidirectional, *rest = arguments
    if not (p and train):
        return original(x, *arguments)
    directions, finals = 2 if bidirectional else 1, []
    for layer in range(layers):
        own = slice(layer * directions, (layer + 1) * directions)
        x = torch.dropout(x, p, train) if layer else x
        x, final = original(
            x, hidden[own], weights[own], has_biases, 1, 0.0, train, bidirectional, *rest
        )
        finals += final
    return x, finals


def _require_no_autograd(subject: str) -> None:
    """A trace below autograd would record the empty tensors of a shape rule as the results."""
    if is_traced_below_autograd():
        raise refusal(f"uses {subject} and gradients", "use only one of them in a build")


def _recurrent_shapes(original: Callable[..., Any], *arguments: Any) -> Any:
    sequence, hidden, weights, _, layers, _, _, bidirectional, batch_first = arguments
    is_fake = isinstance(sequence, FakeTensor | functional_tensor.FunctionalTensor)
    if not is_fake or needs_more_than_shapes(arguments):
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


def _packed_shapes(original: Callable[..., Any], *arguments: Any) -> Any:
    data, _, hidden, weights, _, layers, _, _, bidirectional = arguments
    if not isinstance(data, FakeTensor | functional_tensor.FunctionalTensor):
        return original(*arguments)
    _require_no_autograd("a packed sequence")
    states = hidden if isinstance(hidden, list | tuple) else [hidden]
    directions = 2 if bidirectional else 1
    _check(data.ndim == 2, lambda: "the packed data must have two axes")
    _check(data.shape[1] == weights[0].shape[1], lambda: "the input has the wrong width")
    for state in states:
        _check(state.shape[0] == layers * directions, lambda: "the state has wrong layers")
    output = data.new_empty((data.shape[0], directions * states[0].shape[2]))
    return output, *(state.new_empty(state.shape) for state in states)


@contextlib.contextmanager
def undecomposed(composites: Iterable[OpOverload]) -> Iterator[None]:
    """Stops `aot_compile` from decomposing these and the recurrent layers, without gradients."""
    override: Any = _override_composite_implicit_decomp
    kept = dict.fromkeys((*composites, *RECURRENT, *CTC), _special_op_to_preserve_cia)
    with own_shape_rules(data_sizes=False), override(kept):
        yield


can_preserve: Callable[[OpOverload], bool] = _check_valid_to_preserve
