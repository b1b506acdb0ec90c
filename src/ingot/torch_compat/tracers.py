"""Symbolic sizes, and tracing on fake tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary, StackSummary
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch import _refs
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.export._trace import _ignore_backend_decomps
from torch.fx import GraphModule
from torch.fx.experimental import _config as size_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    free_symbols,
    free_unbacked_symbols,
)
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils._python_dispatch import _disable_current_modes

from ingot.torch_compat.operators import mutates
from ingot.torch_compat.tensors import default_device

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

# PyTorch gives these no types.
sym_not: Any = torch.sym_not
sym_min: Any = torch.sym_min
sym_max: Any = torch.sym_max

tensor_of_symbols: Callable[..., torch.Tensor] = _refs.tensor
"""`torch.tensor`, for data with symbolic numbers."""

_MATH = ("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
SYMBOLIC_MATH = {name: getattr(torch, f"_sym_{name}") for name in _MATH}
"""What a trace records for the functions of `math`."""


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    mode = functional_tensor.FunctionalTensorMode()
    return functional_tensor.dispatch_functionalize(function, mode)


def is_functionalizing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def expression(number: Any) -> Any:
    """The sympy expression of a plain or symbolic number."""
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def number_dtype(example: object) -> torch.dtype:
    if isinstance(example, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(example, int | torch.SymInt) else torch.float64


def example_size(size: torch.SymInt) -> int | None:
    hint = size.node.hint
    return None if hint is None else int(hint)


def size_range(size: torch.SymInt) -> tuple[float, float]:
    node: Any = size.node
    bounds = node.shape_env.bound_sympy(node.expr)
    return float(bounds.lower), float(bounds.upper)


def symbols_in(example: object) -> list[Any]:
    """The sympy symbols in a number, or in the sizes and strides of a tensor."""
    if isinstance(example, torch.Tensor):
        return list(free_symbols(example)) if example.layout is torch.strided else []
    return list(free_symbols(example)) if isinstance(example, Symbolic) else []


def fake_mode_of(fake: torch.Tensor) -> Any:
    return detect_fake_mode([fake])


def new_data_size(mode: FakeTensorMode) -> torch.SymInt:
    """A size that the importer will measure."""
    sizes: Any = mode.shape_env
    with sizes.ignore_fresh_unbacked_symbols():
        size: torch.SymInt = sizes.create_unbacked_symint()
    torch._check(size >= 0)  # type: ignore[no-untyped-call,unused-ignore]
    return size


def _saved_tensors(context: Any) -> Any:
    """Unpacking a saved result runs the fake tensors' own code, which no function mode may see."""
    with torch._C.DisableTorchFunction():
        return vars(torch._C._FunctionBase)["saved_tensors"].__get__(context)


class Tracer:
    """Traces one function on fake tensors, with symbols that no other trace shares."""

    def __init__(self) -> None:
        self._sizes = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)

    def size(self, name: str, example: int) -> torch.SymInt:
        if example > 1:
            return self._integer(self._sizes.create_symbol, name, example)
        return self._integer(self._sizes.create_unspecified_symbol, name, example)

    def number(self, name: str, example: Any) -> Any:
        """A symbolic integer or float that may have any value, 0 and 1 included."""
        if isinstance(example, float):
            source, example = ConstantSource(name), float(example)
            symbol = self._sizes.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
            return self._sizes.create_symfloatnode(symbol, hint=example, source=source)
        return self._integer(self._sizes.create_unspecified_symbol, name, example)

    def _integer(self, create: Callable[..., Any], name: str, example: int) -> torch.SymInt:
        source = ConstantSource(name)
        symbol = create(example, source, DimDynamic.DYNAMIC)
        number = self._sizes.create_symintnode(symbol, hint=example, source=source)
        assert isinstance(number, torch.SymInt)
        return number

    def unknown(self, dtype: torch.dtype) -> Any:
        """An unbacked symbolic number, whose value the function cannot branch on."""
        if dtype.is_floating_point:
            return self._sizes.create_unbacked_symfloat()
        if dtype is torch.bool:
            return self._sizes.create_unbacked_symbool()
        return self._sizes.create_unbacked_symint()

    def unknown_size(self, is_signed: bool) -> torch.SymInt:
        size: torch.SymInt = self._sizes.create_unbacked_symint()
        if not is_signed:
            torch._check(size >= 0)  # type: ignore[no-untyped-call,unused-ignore]
        return size

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def like(
        self, real: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any]
    ) -> torch.Tensor:
        """A fake tensor with its own storage, and the same role in autograd as `real`."""
        with self._mode, torch.inference_mode(False), torch.enable_grad():
            made = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            if real.is_leaf or 0 in real.stride():
                return made.requires_grad_(real.requires_grad)
            return made.copy_(torch.empty_like(made, requires_grad=True))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The context in which `aot_compile` finds this tracer's symbols."""
        # Packages test `is_compiling` before they look at a tensor's values for a short cut.
        compiling = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
        # All versions: this pass is for Dynamo's floats, and would ask it to start again.
        floats = mock.patch.object(graph_compile, "tensorify_python_scalars", lambda *_: None)
        unpacking = mock.patch.object(
            BackwardCFunction, "saved_tensors", property(_saved_tensors), create=True
        )
        with compiling, floats, unpacking, tracing(TracingContext(self._mode)):
            yield

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """A context in which operators make fake tensors."""
        with self._mode, enable_python_dispatcher():
            yield

    def call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Runs a function on fake tensors, without recording a graph."""
        with self.faking(), torch.no_grad():
            return function(*inputs)

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], whole: bool
    ) -> GraphModule:
        """Traces a functional graph. `whole` keeps composite operators, if nothing is mutated."""
        # Otherwise the choice of a back end, or of a view over a copy, would constrain the sizes.
        oblivious = size_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,unused-ignore]
        with (
            _ignore_backend_decomps(),
            oblivious,
            self._mode,
            torch.no_grad(),
            enable_python_dispatcher(),
        ):
            self._sizes.pending_fresh_unbacked_symbols.clear()
            traced = make_fx(function, pre_dispatch=whole)(*inputs)
            if any(mutates(node.target) for node in traced.graph.nodes):
                traced = make_fx(functionalized(traced.forward))(*inputs)
        return traced

    def assumptions(self) -> list[Any]:
        """The sympy conditions on sizes that the trace assumed."""
        guards: list[Any] = [
            *self._sizes.guards,
            *self._sizes.deferred_runtime_asserts.get(None, []),
        ]
        # PyTorch 2.11 files a claim on a float from data here too. `add_checks` covers that.
        return [guard.expr for guard in guards if not free_unbacked_symbols(guard.expr)]

    def add_checks(self, module: GraphModule) -> None:
        """Adds nodes that check what the trace has assumed of its unbacked symbols."""
        with self._mode:
            insert_deferred_runtime_asserts(module, self._sizes, "jit", export=True)

    def claims_on_data(self) -> list[Any]:
        """The sympy conditions on unbacked symbols that the trace assumed."""
        by_symbol = self._sizes.deferred_runtime_asserts
        return [x.expr for symbol in by_symbol if symbol is not None for x in by_symbol[symbol]]


def record_frames(keep: Callable[[Sequence[FrameSummary]], list[FrameSummary]]) -> None:
    """Chooses the frames that the current trace records, in place of every `forward`."""
    tracer: Any = getattr(get_proxy_mode(), "tracer", None)
    if tracer is not None:
        tracer._filter_traceback_frames = lambda frames: StackSummary.from_list(keep(frames))


def is_traced_below_autograd() -> bool:
    """Whether a tracer is recording the operators that composite kernels and autograd call."""
    mode = get_proxy_mode()
    return mode is not None and not mode.pre_dispatch


@contextlib.contextmanager
def without_tracers() -> Iterator[None]:
    """Within a trace, lets operators run on real tensors, unrecorded."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


without_autocast: Callable[[], Any] = torch._C._DisableAutocast


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Suspends the caller's trace and modes, so that another trace can be made."""
    with (
        _disable_current_modes(),
        tracing(None),
        without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        contextlib.nullcontext() if default_device() is None else torch.device("cpu"),
    ):
        yield
