"""Finds the direct edges of an operator, by trying every choice for it on sample calls.

A rule or an autograd formula runs while its calls are intercepted, and a lowering runs on a Builder
of its own. A sample is a `BoundCall` with an `Operand` in place of each tensor. Where it can, a
sample runs on real tensors, which is ten times as fast as on fake ones.
"""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.export._trace import _ignore_backend_decomps

from ingot import torch_compat
from ingot.artifacts.operators.dependencies import LOWERINGS
from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.sizes import Symbol
from ingot.ir.text import op_name
from ingot.lower import complex_rules, complex_values
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.draws import STATE, RandomStream
from ingot.lower.lowering import Context, EagerLayout, OpOverload
from ingot.lower.policy.forms import functional_forms
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import Rule
from ingot.lower.symbolic import SizeTable
from ingot.tools.coverage.samples import Operand
from ingot.torch_compat.overrides import PACKED_RECURRENT
from ingot.torch_compat.recurrent_layers import RECURRENT

WITHOUT_KERNEL = frozenset({"view", "concat", "full", "iota", "constant", "require"})

_OTHER_DTYPES = (
    torch.complex64,
    torch.float64,
    torch.int64,
    torch.bfloat16,
    torch.bool,
    torch.uint8,
)
_MOST_SAMPLES = 48
_MOST_COMBINATIONS = 16
"""After so many samples of an overload, a new combination of old features no longer counts."""
_MOST_INNER_SAMPLES = 6
"""The limit for an overload that is only reached through others."""


def packet_name(operator):
    return str(operator.overloadpacket).replace(".", "::")


@functools.cache
def is_supported(operator):
    """Whether the default policy has a choice for it, if only for complex tensors."""
    for_complex = complex_rules.choices(operator, lambda _: [])
    rules = [*Policy().rules(operator), *(x for x in for_complex if isinstance(x, Rule))]
    return torch_compat.is_functional(operator) and bool(rules or Policy().lowering(operator))


def keeping_composites():
    """Within it, a composite operator is intercepted whole, as export records it."""
    return torch._C._AutoDispatchBelowAutograd()


def as_sample(operator, args, kwargs):
    """None if the call has a sparse tensor or a symbolic size."""

    def described(leaf):
        return Operand(tuple(leaf.shape), leaf.dtype) if torch.is_tensor(leaf) else leaf

    call = BoundCall.bind(operator, args, kwargs)
    tensors = [x for x in leaves(call.arguments) if torch.is_tensor(x)]
    if any(x.layout is not torch.strided or x.is_nested for x in tensors):
        return None
    numbers = leaves([call.arguments, [x.shape for x in tensors]])
    is_symbolic = any(isinstance(x, torch_compat.Symbolic) for x in numbers)
    return None if is_symbolic else call.map(described)


class Recorder:
    """Collects edges by packet. What it finds depends only on the samples and their order."""

    def __init__(self, covered, runs_eagerly):
        """It also records the operators that others call, except for the packets in `covered`."""
        self.forward, self.backward = defaultdict(set), defaultdict(set)
        self._covered, self._runs_eagerly = covered, runs_eagerly
        self._features, self._counts, self._varied = set(), Counter(), set()
        self._tracer = torch_compat.Tracer()

    def record(self, sample, is_inner=False):
        """Records the sample if it is unlike the earlier ones, and then some variations of it."""
        operator = sample.operator
        count = self._counts[operator]
        limit = _MOST_INNER_SAMPLES if is_inner else _MOST_SAMPLES
        if count >= limit or not is_supported(operator):
            return
        features = {(operator, at, x) for at, x in _features(sample)}
        if count < _MOST_COMBINATIONS:
            features.add(frozenset(features))
        if features <= self._features or (inner := self._try_static(sample)) is None:
            return
        self._features |= features
        self._counts[operator] += 1
        dtypes = [_OTHER_DTYPES[count % len(_OTHER_DTYPES)]] if self._runs_eagerly else []
        if not is_inner and operator not in self._varied and _has_long_axis(sample):
            self._varied.add(operator)
            self._try(_Trial(sample, torch_compat.Tracer(), is_dynamic=True), differentiates=False)
            dtypes = _OTHER_DTYPES
        for dtype in dtypes:
            if (recast := sample.map(functools.partial(_recast, dtype))) != sample:
                # The integers of a real tensor are zeros, which cannot be divided by.
                is_real = self._runs_eagerly and dtype is not torch.int64
                trial = _Trial(recast, None if is_real else self._tracer)
                inner += self._try(trial, differentiates=dtype.is_complex) or []
        for call in inner:
            if packet_name(call.operator) not in self._covered:
                self.record(call, is_inner=True)

    def _try_static(self, sample):
        # Under autograd, only a trace takes a recurrent layer for a loop.
        if self._runs_eagerly and sample.operator in RECURRENT:
            self._try(_Trial(sample, self._tracer))
        inner = self._try(_Trial(sample)) if self._runs_eagerly else None
        if inner is None:  # Eager may have objected to the made-up elements.
            return self._try(_Trial(sample, self._tracer))
        return inner

    def _try(self, trial, differentiates=True):
        """Adds the edges of one call. Returns the calls that it made, or None if it is invalid."""
        operator = trial.sample.operator
        with trial.context(), _ignore_backend_decomps(), torch.no_grad():
            try:
                results = trial.results()
            except Exception:  # PyTorch rejects invalid calls with errors of all kinds.
                return None
            edges, choices = self.forward[packet_name(operator)], _choices(operator)
            if any(map(_is_complex, leaves([trial.sample.arguments, results]))):
                choices = complex_rules.choices(operator, _choices)
            for choice in choices:
                with contextlib.suppress(Exception):  # A choice that fails emits nothing.
                    if isinstance(choice, Rule):
                        edges |= trial.decomposed(choice)
                    else:
                        edges |= (lowered := trial.lowered(choice, results))
                        self.forward[LOWERINGS] |= {x for x in lowered if x.startswith("dtype::")}
            if differentiates:
                self.backward[packet_name(operator)] |= trial.differentiated()
        return trial.inner


class _Trial:
    """One sample, on real tensors or a tracer's fake ones. Equal dynamic sizes share a symbol."""

    def __init__(self, sample, tracer=None, is_dynamic=False):
        self.sample, self.inner = sample, []
        self._tracer, self._sizes, self._symbols = tracer, SizeTable(), {}
        operands = [x for x in leaves(sample.arguments) if isinstance(x, Operand)]
        dtypes = [x.dtype for x in operands]
        dtypes += [x for x in leaves(sample.arguments) if isinstance(x, torch.dtype)]
        self._given = _dtype_nodes(x.to_real() for x in dtypes)
        for size in sorted({n for x in operands for n in x.shape if n > 1 and is_dynamic}):
            self._symbols[size] = tracer.size(f"size{size}", size)
            bounded = Symbol(f"n{size}", 2, 16 * size)  # Some lowerings decline unbounded sizes.
            self._sizes.define(torch_compat.expression(self._symbols[size]), bounded)

    def context(self):
        return self._tracer.faking() if self._tracer else enable_python_dispatcher()

    def call(self):
        def symbolic(size):
            return self._symbols.get(size, size)

        def tensor(leaf):
            if not isinstance(leaf, Operand):
                return leaf
            if self._tracer:
                return self._tracer.tensor(list(map(symbolic, leaf.shape)), leaf.dtype)
            return _filled(leaf)

        def argument(parameter, value):
            if parameter.name in ("size", "shape") and parameter.type == "List[SymInt]":
                return list(map(symbolic, value))
            return list(value) if isinstance(value, tuple) else value

        call = self.sample.map(tensor)
        parameters = torch_compat.parameters(call.operator)
        return BoundCall(call.operator, tuple(map(argument, parameters, call.arguments)))

    def results(self):
        has_shape_rule = self.sample.operator in (*_RECURRENT, *_CTC, _LEAST_SQUARES)
        with torch_compat.own_shape_rules() if has_shape_rule else contextlib.nullcontext():
            return leaves(self.call().apply(self.sample.operator))

    def lowered(self, lowering, results):
        builder = Builder()

        def value(leaf):
            if not torch.is_tensor(leaf):
                return self._sizes.size(leaf) if isinstance(leaf, torch.SymInt) else leaf
            param = builder.param(complex_values.stored_type(self._sizes.type(leaf)))
            return complex_values.loaded(builder, param, leaf.is_complex())

        def layout(position):
            tensor = call.arguments[position]
            return EagerLayout(tensor, indexing.dense_strides(tensor.shape), 0)

        call = self.call().map(value)
        types = tuple(self._sizes.type(x) if torch.is_tensor(x) else None for x in results)
        bits = RandomStream(builder, lambda: builder.param(STATE)).bits
        context = Context(builder, call.operator, types, layout, layout, bits)
        call.for_lowering(lowering).apply(lowering, context)
        bodies = (body for node in builder.nodes for body in node.op.bodies)
        nodes = [*builder.nodes, *(node for body in bodies for node in body.walk())]
        names = {op_name(node.op) for node in nodes if not node.op.bodies} - WITHOUT_KERNEL
        values = (x for node in nodes for x in node.inputs + node.outputs)
        dtypes = _dtype_nodes(x.dtype for x in values if not _is_empty(x))
        return {f"ingot::{name}" for name in names} | (dtypes - self._given)

    def decomposed(self, rule):
        # As in the importer, only PyTorch's rules are traced with composites decomposed.
        whole = contextlib.nullcontext() if rule.source == "pytorch" else keeping_composites()
        call = self.call()
        with whole, self._intercepting() as edges:
            result = call.apply(rule.function)
        return set() if result is NotImplemented else edges

    def differentiated(self):
        """What the forward and backward passes call under autograd."""
        operands = [x for x in leaves(self.sample.arguments) if isinstance(x, Operand)]
        inexact = [
            at for at, x in enumerate(operands) if x.dtype.is_floating_point or x.dtype.is_complex
        ]
        if not inexact:
            return set()
        with contextlib.suppress(Exception):
            return self._gradients(inexact)
        # Some arguments have no derivative, so each is tried alone.
        edges = set()
        for position in inexact:
            with contextlib.suppress(Exception):
                edges |= self._gradients([position])
        return edges

    def _gradients(self, positions):
        call = self.call()
        tensors = [x for x in leaves(call.arguments) if torch.is_tensor(x)]
        wanted = [tensors[at].requires_grad_() for at in positions]
        has_loop = call.operator in RECURRENT
        patches = torch_compat.without_faulty_rules() if has_loop else contextlib.nullcontext()
        with torch.enable_grad(), patches, self._intercepting() as edges:
            results = leaves(call.apply(call.operator))
            roots = [x for x in results if torch.is_tensor(x) and x.requires_grad]
            # A formula may branch on which results have a gradient, or refuse some of them.
            for chosen in [roots, *([x] for x in roots[:3] if len(roots) > 1)] if roots else ():
                vectors = list(map(torch.empty_like, chosen))
                try:
                    torch.autograd.grad(chosen, wanted, vectors, True, allow_unused=True)
                except RuntimeError:
                    if len(roots) == 1:
                        raise
        return edges

    @contextlib.contextmanager
    def _intercepting(self):
        edges = set()

        def handle(operator, args, kwargs):
            results = operator(*args, **kwargs)
            if isinstance(operator, OpOverload) and operator.namespace != "prim":
                edges.update(map(packet_name, _forms(operator)))
                tensors = (x for x in leaves(results) if torch.is_tensor(x))
                dtypes = (x.dtype.to_real() for x in tensors if not _is_empty(x))
                edges.update(_dtype_nodes(dtypes) - self._given)
                self.inner += samples_of_call(operator, args, kwargs)
            return results

        with torch_compat.intercepted(handle):
            yield edges


_RECURRENT = (*RECURRENT, *PACKED_RECURRENT)
_CTC = (torch.ops.aten.ctc_loss.Tensor, torch.ops.aten.ctc_loss.IntList)
_LEAST_SQUARES = torch.ops.aten.linalg_lstsq.default
_choices = functools.cache(Policy(experimental=True).choices)
_forms = functools.cache(functional_forms)


def samples_of_call(operator, args, kwargs):
    """The samples that a functional graph would hold for a call."""
    samples = (as_sample(x, args, kwargs) for x in _forms(operator) if _takes(x, args))
    return [x for x in samples if x]


def _takes(operator, args):
    return len(args) <= len(torch_compat.parameters(operator))


def _dtype_nodes(dtypes):
    names = {str(x).removeprefix("torch.") for x in dtypes}
    return {f"dtype::{name}" for name in names - {"bool", "int64", "float32"}}


def _filled(operand):
    """Zeros are valid indices, and these matrices are positive definite."""
    if not (operand.dtype.is_floating_point or operand.dtype.is_complex):
        return torch.zeros(operand.shape, dtype=operand.dtype)
    values = torch.full(operand.shape, 0.25, dtype=operand.dtype)
    if values.ndim >= 2:
        values.diagonal(0, -2, -1).fill_(0.75)
    return values


def _is_empty(tensor):
    return any(type(size) is int and size == 0 for size in tensor.shape)


def _is_complex(leaf):
    has_dtype = isinstance(leaf, torch.Tensor | Operand)
    return leaf.dtype.is_complex if has_dtype else isinstance(leaf, complex)


def _recast(dtype, leaf):
    is_float = isinstance(leaf, Operand) and leaf.dtype is torch.float32
    return Operand(leaf.shape, dtype) if is_float else leaf


def _has_long_axis(sample):
    shapes = [x.shape for x in leaves(sample.arguments) if isinstance(x, Operand)]
    return all(map(all, shapes)) and (not shapes or max(itertools.chain([0], *shapes)) > 1)


def _features(sample):
    """What a choice is likely to branch on, with the position of the argument."""
    for position, argument in enumerate(sample.arguments):
        if isinstance(argument, tuple):
            yield position, min(len(argument), 4)
        for leaf in leaves(argument):
            if isinstance(leaf, Operand):
                yield position, (leaf.dtype, len(leaf.shape), 0 in leaf.shape, 1 in leaf.shape)
                yield position, ("digits", len(str(max(leaf.shape, default=0))))
            elif type(leaf) in (int, float) and abs(leaf) < float("inf"):
                yield position, repr(max(-3, min(leaf, 4)))
            else:
                yield position, repr(leaf)
