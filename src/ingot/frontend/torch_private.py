"""The only module that touches PyTorch's private APIs. It works on PyTorch 2.11 and newer."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from traceback import FrameSummary, StackSummary
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._C._dynamo import guards as native_guards
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.utils import (
    _check_valid_to_preserve,
    _get_decomp_for_cia,
    _special_op_to_preserve_cia,
)
from torch._functorch import aot_autograd, partitioners
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, tracing
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.dynamic_shapes import _DerivedDim, _DimHint
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.export.pt2_archive._package import load_pt2
from torch.fx import GraphModule
from torch.fx.experimental import _config as size_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["OpOverload"]

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_check: Callable[..., None] = torch._check

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

SYMBOLIC_MATH = {
    name: getattr(torch, f"_sym_{name}")
    for name in (
        "sqrt",
        "log2",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "asin",
        "acos",
        "atan",
    )
}
"""What a trace records for the functions of `math`."""


@dataclass(frozen=True)
class Parameter:
    """An argument in an operator's schema."""

    name: str
    type: str
    """As in `Optional[List[SymInt]]`. A Scalar is a `Number`."""
    default: Any
    keyword_only: bool
    length: int | None
    """The N of `int[N]`."""


@functools.cache
def parameters(operator: OpOverload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, _type_name(a.real_type), a.default_value, a.kwarg_only, a.N)  # type: ignore[attr-defined]
        for a in operator._schema.arguments
    )


def _type_name(type: Any) -> str:
    """PyTorch's own spelling does not tell `SymInt` from `int`."""
    inner = ", ".join(map(_type_name, type.containedTypes()))
    name: str = type.kind().removesuffix("Type")
    return f"{name}[{inner}]" if inner else name


def mutates(operator: object) -> bool:
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def returns_nothing(operator: OpOverload) -> bool:
    return not operator._schema.returns


def returns_view(operator: object) -> bool:
    """Whether the results share the storage of the first argument."""
    return isinstance(operator, OpOverload) and operator.is_view


def registered_decomposition(operator: OpOverload) -> Callable[..., Any] | None:
    return decomposition_table.get(operator)


def composite_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """The definition of an operator that PyTorch itself computes by calling others."""
    # `operator.decompose` would lead to whatever a table has put in its place.
    kernel = _get_decomp_for_cia(operator) if operator._can_decompose() else None
    is_native = kernel is not None and kernel is not operator.py_kernels.get(_COMPOSITE)
    return _native_composite(operator) if is_native else kernel


@functools.cache
def _native_composite(operator: OpOverload) -> Callable[..., Any]:
    """The same function each time, so that its traces are found again."""
    return functools.partial(operator._op_dk, _COMPOSITE)


def schema(operator: OpOverload) -> str:
    return str(operator._schema)


def is_functional(operator: OpOverload) -> bool:
    """Whether a functional graph can hold it. It cannot hold named tensors."""
    return not mutates(operator) and "name" not in operator._overloadname.lower()


def operator_name(operator: object) -> str | None:
    """The name of an overload, a packet or a custom operator. None for anything else."""
    operator = getattr(operator, "_opoverload", operator)
    return str(operator) if isinstance(operator, OpOverload | OpOverloadPacket) else None


def dispatched_names() -> list[str]:
    """The overloads of every library that is loaded, as in `aten::add.Tensor`."""
    return list(torch._C._dispatch_get_all_op_names())


def overloads(namespace: str, name: str) -> list[OpOverload]:
    """Those of a packet, if there is one. Most that only TorchScript knows are left out."""
    is_word = (namespace + name).isascii() and namespace.isidentifier() and name.isidentifier()
    if not is_word or not torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"):
        return []
    packet = getattr(getattr(torch.ops, namespace), name)
    every = [getattr(packet, overload) for overload in packet.overloads()]
    return [x for x in every if torch._C._dispatch_has_kernel(x.name())] or every


def aten_operators() -> list[OpOverload]:
    names = sorted(x.removeprefix("aten::") for x in dispatched_names() if x.startswith("aten::"))
    parts = (name.partition(".") for name in names)
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts]


def as_aten(prim: Any) -> Callable[..., Any]:
    """What computes one of the `prims` with ATen operators."""
    function: Callable[..., Any] = prim.impl_aten
    return function


def intercepted(handle: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Within it, `handle(operator, args, kwargs)` takes the place of each call of an operator."""
    return _Interceptor(handle)


class _Interceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    mode = functional_tensor.FunctionalTensorMode()
    return functional_tensor.dispatch_functionalize(function, mode)


def is_functionalizing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def expression(number: Any) -> Any:
    """A number, symbolic or not, in sympy."""
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def example_size(size: torch.SymInt) -> int | None:
    hint = size.node.hint
    return None if hint is None else int(hint)


def size_range(size: torch.SymInt) -> tuple[float, float]:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return float(bounds.lower), float(bounds.upper)


def symbols_in(example: object) -> list[Any]:
    """The sympy symbols in a number, or in the sizes and strides of a tensor."""
    if isinstance(example, torch.Tensor):
        return list(free_symbols(example)) if example.layout is torch.strided else []
    return list(free_symbols(example)) if isinstance(example, Symbolic) else []


class Tracer:
    """Traces one function on tensors without data, with symbols that no other trace shares."""

    def __init__(self) -> None:
        self._sizes = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)

    def size(self, name: str, example: int) -> torch.SymInt:
        source = ConstantSource(name)
        create = self._sizes.create_symbol if example > 1 else self._sizes.create_unspecified_symbol
        symbol = create(example, source, DimDynamic.DYNAMIC)
        size = self._sizes.create_symintnode(symbol, hint=example, source=source)
        assert isinstance(size, torch.SymInt)
        return size

    def unknown(self, dtype: torch.dtype) -> Any:
        """A number of which the function can learn nothing."""
        if dtype.is_floating_point:
            return self._sizes.create_unbacked_symfloat()
        if dtype is torch.bool:
            return self._sizes.create_unbacked_symbool()
        return self._sizes.create_unbacked_symint()

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def like(
        self, real: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any]
    ) -> torch.Tensor:
        """With memory of its own, and the part that `real` has in autograd."""
        with self._mode, torch.inference_mode(False), torch.enable_grad():
            made = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            if real.is_leaf or 0 in real.stride():
                return made.requires_grad_(real.requires_grad)
            return made.copy_(torch.empty_like(made, requires_grad=True))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """For a trace by `aot_compile`, which finds its symbols here.

        Libraries ask `is_compiling` before they look at a tensor's values for a short cut.
        """
        before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        try:
            with tracing(TracingContext(self._mode)):
                yield
        finally:
            torch.compiler._is_compiling_flag = before

    def call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """The results, without data and without a graph."""
        with self._mode, torch.no_grad(), enable_python_dispatcher():
            return function(*inputs)

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], whole: bool
    ) -> GraphModule:
        """A graph without mutation. `whole` keeps composite operators, if nothing is mutated."""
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
        """What the trace took to be true of the sizes."""
        guards: list[Any] = [
            *self._sizes.guards,
            *self._sizes.deferred_runtime_asserts.get(None, []),
        ]
        return [guard.expr for guard in guards]


@dataclass(frozen=True)
class DimRequest:
    """What a dynamic entry of `dynamic_shapes` asks for: an axis of `scale * root + offset`."""

    root: str | None
    """The name of the user's `Dim`; None for `Dim.AUTO` and `Dim.DYNAMIC`."""
    low: int | None
    high: int | None
    scale: int = 1
    offset: int = 0
    optional: bool = False


def dim_request(dim: object) -> DimRequest | None:
    """None for a static axis. It raises `TypeError` for what is no kind of `Dim`."""
    if isinstance(dim, _DimHint):
        request = DimRequest(None, dim.min, dim.max, optional=dim.type.name == "AUTO")
        return None if dim.type.name == "STATIC" else request
    if isinstance(dim, Dim):
        root, size = (dim.root, dim.fn) if isinstance(dim, _DerivedDim) else (dim, int)
        high = root.max if isinstance(root.max, int) else None
        return DimRequest(root.__name__, root.min, high, size(1) - size(0), size(0))
    if dim is None or isinstance(dim, int):
        return None
    raise TypeError(dim)


def record_frames(keep: Callable[[Sequence[FrameSummary]], list[FrameSummary]]) -> None:
    """Chooses the frames that the trace under way records. By default they are all `forward`s."""
    tracer: Any = getattr(get_proxy_mode(), "tracer", None)
    if tracer is not None:
        tracer._filter_traceback_frames = lambda frames: StackSummary.from_list(keep(frames))


def guards_code(program: ExportedProgram) -> list[str]:
    """Python expressions that the sizes of the inputs must satisfy."""
    return list(program._guards_code)


def load_program(file: Any) -> ExportedProgram:
    """Like `torch.export.load`, which logs the true cause of a failure and raises another."""
    try:
        return load_pt2(file).exported_programs["model"]
    except (RuntimeError, KeyError) as error:
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception:
            raise error from None


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    return pytree.tree_unflatten(leaves, spec)


def open_container(container: object) -> tuple[list[tuple[Any, Any]], Callable[..., Any]] | None:
    """If PyTorch knows the type: its keys with their items, and what rebuilds it from items."""
    definition = pytree.SUPPORTED_NODES.get(pytree._get_node_type(container))
    if definition is None:
        return None
    items, context = definition.flatten_fn(container)
    keys: list[Any] = list(range(len(items)))
    if definition.flatten_with_keys_fn:
        entries: list[Any] = [entry for entry, _ in definition.flatten_with_keys_fn(container)[0]]
        keys = [getattr(entry, dataclasses.fields(entry)[0].name) for entry in entries]
    return list(zip(keys, items, strict=True)), lambda new: definition.unflatten_fn(new, context)


RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_CTC = (aten.ctc_loss.Tensor, aten.ctc_loss.IntList)


@contextlib.contextmanager
def own_shape_rules() -> Iterator[None]:
    """For a trace that keeps these operators whole, whose shapes PyTorch finds by running them.

    It would unroll a recurrent layer, which fixes its length, and read the lengths of a CTC loss.
    """
    with _without_faulty_rules(), contextlib.ExitStack() as undo:
        for operator in RECURRENT:
            places: Any = (operator.py_kernels, _COMPOSITE), (decomposition_table, operator)
            for table, key in places:
                shapes = functools.partial(_recurrent_shapes, table[key])
                undo.callback(table.__setitem__, key, table[key])
                table[key] = shapes
        for operator in _CTC:
            undo.callback(operator.py_kernels.pop, _COMPOSITE)
            operator.py_kernels[_COMPOSITE] = functools.partial(_ctc_shape, operator)
        for operator in (*RECURRENT, *_CTC):
            operator._dispatch_cache.clear()
            undo.callback(operator._dispatch_cache.clear)
        yield


@contextlib.contextmanager
def _without_faulty_rules() -> Iterator[None]:
    """PyTorch's tracers would open these before Ingot sees them, by rules that are wrong."""
    autograd = torch._C.DispatchKey.Autograd
    with contextlib.ExitStack() as undo:
        for operator in (
            aten.multilabel_margin_loss_forward.default,
            aten.multi_margin_loss.default,
        ):
            if (rule := operator.py_kernels.pop(autograd, None)) is not None:
                operator._dispatch_cache.clear()
                undo.callback(operator._dispatch_cache.clear)
                undo.callback(operator.py_kernels.__setitem__, autograd, rule)
        yield


def _ctc_shape(operator: OpOverload, scores: Any, *others: Any) -> Any:
    if not isinstance(scores, FakeTensor | functional_tensor.FunctionalTensor):
        return operator._op_dk(_COMPOSITE, scores, *others)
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


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Sets aside the trace and the modes of whoever called, so that another can be made."""
    no_autocast: Any = torch._C._DisableAutocast
    with (
        _disable_current_modes(),
        tracing(None),
        no_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _minimum_cut(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A mutated input has changed by the time that backward runs, so only a copy may be saved."""
    graph, parameters = joint.graph, joint.graph.find_nodes(op="placeholder")
    mutated = [getattr(x, "mutated_input", None) for x in graph.output_node().meta["desc"]]
    for given in (x for x in parameters if x.meta["desc"] in mutated):
        with graph.inserting_after(parameters[-1]):
            copy = graph.call_function(aten.clone.default, (given,))
        with given.meta["val"].fake_mode:
            copy.meta = {"val": given.meta["val"].clone(), "recompute": CheckpointPolicy.MUST_SAVE}
        for user in [x for x in given.users if x is not copy and x.op != "output"]:
            if "as_strided" not in str(user.target):
                user.replace_input_with(given, copy)
    return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)


def aot_compile(
    module: Any,
    examples: Sequence[Any],
    inference: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    decompositions: dict[OpOverload, Callable[..., Any]],
) -> Callable[..., Any]:
    """Traces a module for the three compilers. A minimum cut chooses what backward finds saved."""
    unseen: Any = torch.compiler.disable  # Dynamo may be watching when backward runs.
    # A tangent with the strides of an output would lose elements where that one's windows overlap.
    dense_tangents = autograd_config.patch(guess_tangent_strides_as_outputs=False)
    with _without_faulty_rules(), dense_tangents:
        return aot_autograd.aot_module_simplified(
            module,
            examples,
            fw_compiler=forward,
            bw_compiler=unseen(lambda *given: boxed(unseen(backward(*given).run))),
            inference_compiler=inference,
            partition_fn=_minimum_cut,
            decompositions=decompositions,
        )


def boxed(run: Callable[..., Any]) -> Any:
    """As AOTAutograd calls a graph: with a list, which it may empty to free memory sooner."""

    def call(arguments: list[Any]) -> Any:
        return run(*arguments)

    vars(call).update(_boxed_call=True, run=run)
    return call


def traced_interface() -> tuple[list[int], bool]:
    """Of the function being compiled: the inputs that it writes to, and whether its graph takes
    and returns just what it does."""
    about = TracingContext.get().fw_metadata
    assert about is not None
    mutated = list(about.mutated_inp_runtime_indices)
    wrapped = about.tokens or about.grad_enabled_mutation is not None
    subclasses = any(type(x).__name__ != "PlainTensorMeta" for x in about.subclass_inp_meta)
    return mutated, not (mutated or wrapped or subclasses)


@contextlib.contextmanager
def custom_function_arguments(change: Callable[[Any], Any]) -> Iterator[None]:
    """Changes what this thread passes to an `autograd.Function`, which no mode gets to see."""
    original, thread = vars(torch.autograd.Function)["apply"], threading.get_ident()

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return original.__func__(
            kind, *(change(args) if threading.get_ident() == thread else args), **kwargs
        )

    setattr(torch.autograd.Function, "apply", classmethod(apply))  # noqa: B010
    try:
        yield
    finally:
        setattr(torch.autograd.Function, "apply", original)  # noqa: B010


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def is_stand_in(value: object) -> bool:
    if isinstance(value, FakeTensor | functional_tensor.FunctionalTensor):
        return True
    return isinstance(value, torch.Tensor) and torch._is_functional_tensor(value)


def is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested


def is_transforming(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether another tracer, `vmap` or forward-mode autograd is at work."""
    return (
        any(map(is_stand_in, tensors))
        or get_proxy_mode() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test for as many tensors with the same metadata, under the same dispatch keys."""
    unknown: Any = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return native_guards.TensorGuards(*tensors, **unknown).check


SETTINGS: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch._C._is_any_autocast_enabled,
    functools.partial(torch.get_autocast_dtype, "cpu"),
    torch._C._is_tracing,
    functools.partial(getattr, torch.autograd.forward_ad, "_current_level"),
)
"""Each reads something that changes what a call does, or who must see it."""

NATIVE_LIBRARY: str = torch._C.__file__
empty_strided: Callable[..., torch.Tensor] = native_guards._empty_strided_cpu  # type: ignore[attr-defined]
