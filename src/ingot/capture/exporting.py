"""Traces a module or a function with `torch.export`, under an observer."""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from ingot import torch_compat
from ingot.capture import argument_forms, comparison
from ingot.capture.autograd import AutogradStop, WithAutograd, WithoutAutograd
from ingot.capture.exported import Exported, FixedSizes, Transition, placeholders, user_outputs
from ingot.capture.fakes import refusing_numpy, uncaught_failures
from ingot.capture.flow.choice import OptionalStaging
from ingot.capture.flow.conversion import Conversion
from ingot.capture.flow.nesting import drop_unused_regions, nest_regions
from ingot.capture.flow.regions import Regions
from ingot.capture.flow.signals import FailedPath, RetraceStop, StagingStop
from ingot.capture.functional import (
    functionalized,
    inline_wrappers,
    remove_simple_effects,
    written_through_copies,
)
from ingot.capture.interface import Arguments, BoundExamples
from ingot.capture.invocation import Invocation, Shapes
from ingot.capture.modules import modules_of
from ingot.capture.products import VectorJacobian, marked_cotangents
from ingot.capture.python.bytecode import has_table_literal
from ingot.capture.python.heap import Restoring
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Place
from ingot.capture.sizes import dynamic
from ingot.capture.sizes.dynamic import Axis, Dims
from ingot.capture.sizes.fixing_calls import KeepingSizes
from ingot.capture.state import caches, control_buffers
from ingot.capture.state.autograd_flags import FlagUses
from ingot.capture.state.control_buffers import ControlBuffer
from ingot.capture.state.phases import TOLERATED, PhaseRun, eager_observer
from ingot.capture.structure import Structure
from ingot.capture.trained import FakeWeights, LooseWeightStop
from ingot.capture.training import training_effects
from ingot.errors import IngotError, UnsupportedError
from ingot.lower import origins
from ingot.lower.diagnostics import INPUTS, explained, needs_values, place_of
from ingot.lower.tensors import tensors_of
from ingot.torch_compat import facts

_STORAGE = "ingot_state"
"""The attribute under which the storage of the state is handed to export, as buffers."""
_LOOSE = "trained"


class _Trace(NamedTuple):
    program: ExportedProgram
    result: Structure
    answers: tuple[Any, ...]
    """The conditions on sizes that the model saw."""
    regions: Regions | None
    """Set if it has staged a branch or a loop."""


@dataclass(frozen=True)
class _Workarounds:
    """Departures from eager that a trace may need. Each is enabled only after a trace fails."""

    buffers: Sequence[ControlBuffer] = ()
    admits_tracing: bool = False
    hashing: BaseException | None = None
    """The failure of the first try to hash a size. Once there is one, sizes have hashes."""
    changes_buffers: bool = False
    """Whether the model changes a buffer that steers it, which therefore is no literal."""
    loose_weights: tuple[Tensor, ...] = dataclasses.field(default=(), compare=False)
    """The tensors that need gradients, and are in no module that the source is known to use."""


class _Root(nn.Module):
    """The module that is exported. Its inputs are flat, so export never sees the source's own."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        buffers: Mapping[str, Sequence[Tensor]],
        call: Callable[..., Any],
    ) -> None:
        super().__init__()
        for number, module in enumerate(modules):
            self.add_module(f"{origins.ROOT}{number}", module)
        for name, tensors in buffers.items():
            self.add_module(name, holder := nn.Module())
            for number, tensor in enumerate(tensors):
                holder.register_buffer(str(number), tensor)
        self.call = call

    def forward(self, *ingot_inputs: Tensor) -> Any:
        return self.call(self, ingot_inputs)


class PythonEntry:
    """A Python source with its examples. `sizes` override the sizes of the examples."""

    def __init__(
        self,
        source: Callable[..., Any],
        bound: BoundExamples,
        dims: Dims,
        sizes: Mapping[Axis, int],
        optional: OptionalStaging,
    ) -> None:
        self._optional = optional
        self._source, self._bound, self._dims, self._sizes = source, bound, dims, sizes
        self._invocation, self._modules = Invocation(source, bound), modules_of(source)
        self._workarounds, self._conversion = _Workarounds(), Conversion(optional)
        self._checked: dict[Exported, Exported] = {}
        self._runs: dict[ExportedProgram, PhaseRun] = {}
        self._product: VectorJacobian | None = None

    def with_sizes(self, fixed: FixedSizes) -> "PythonEntry":
        if not fixed:
            return self
        dims = dict.fromkeys(self._dims.keys() - dict(fixed).keys(), Dim.AUTO)
        return PythonEntry(
            self._source, self._bound, dims, {**self._sizes, **dict(fixed)}, self._optional
        )

    def trace(self, run: PhaseRun) -> Exported:
        arguments = self._bound.arguments
        with (
            torch_compat.own_shape_rules(),
            torch_compat.plain_mutation(),
            facts.unbound_offsets(),
            explained(arguments.ports, arguments.values),
        ):
            program, result, answers, regions = self._export_with_retries(run)
            tensors = tensors_of(program)
            used = (spec.target for spec, node in placeholders(program) if node.users)
            run.used = [x for name in used if isinstance(x := tensors.get(name or ""), Tensor)]
            run.written = [
                x for name in _written_weights(program) if isinstance(x := tensors[name], Tensor)
            ]
            _untie_unused(program, run.written)
            # Dropout in a model that is in eval mode is deliberate, and gets no warning.
            trains = any(x.training for root in self._modules for x in root.modules())
            # Nor does a training step, which is meant to be in training mode.
            is_step = self._invocation.differentiates and any(x.requires_grad for x in run.written)
            training = training_effects(program) if trains and not is_step else frozenset()
            is_port = [at < len(result.paths) for at in range(len(user_outputs(program)))]
            paths = [(INPUTS, port) for port in range(len(arguments.tensors))]
            # A written tensor that is no buffer yet cannot be functionalized. It is about to
            # become state, and this trace will then be made again.
            is_provisional = bool(run.written_places)
            if regions:
                inline_wrappers(program.graph_module)
                drop_unused_regions(program.graph_module)
            reshaped_and_written = written_through_copies(program)
            remove_simple_effects(program.graph_module)
            is_oblivious = regions or self._invocation.differentiates
            with facts.without_guards_on_one() if is_oblivious else contextlib.nullcontext():
                exported = make_exported(
                    program, arguments, result, is_port, self._dims, paths, is_provisional
                )
        if regions and not is_provisional:
            nest_regions(exported.program.graph_module, regions)
        self._runs[exported.program] = run
        return dataclasses.replace(
            exported,
            answers=answers,
            transition=Transition({f"{_STORAGE}.{at}": x for at, x in enumerate(run.storage)}),
            examples=arguments.tensors,
            call=lambda *inputs: self._invocation.eager_outputs(result, inputs),
            training=training,
            reshaped_and_written=reshaped_and_written,
            with_product=functools.cache(functools.partial(self._with_product, run)),
        )

    def _with_product(self, run: PhaseRun, product: VectorJacobian) -> Exported:
        entry = copy.copy(self)
        entry._product = product
        entry._invocation = dataclasses.replace(self._invocation, differentiates=True)
        return dataclasses.replace(entry.trace(run.again()), call=entry._eager_gradients)

    def samples(self, exported: Exported) -> list[caches.Sample]:
        found = map(self._invocation.rehearse, Shapes(exported).spread())
        return [(self._invocation.leaves, each.inputs) for each in found if each]

    def name_of(self, place: Place) -> str | None:
        for path, module in (x for root in self._modules for x in root.named_modules()):
            if torch_compat.buffers_of(module) is place.owner:
                return f"{path}.{place.key}".removeprefix(".")
        return None

    def checked(self, traces: list[Exported]) -> list[Exported]:
        """Compares the traces with eager, and adds any conditions that this shows to the first."""
        first = traces[0]
        if first not in self._checked:
            run = self._runs[first.program]
            effects = bool(run.layout.places or run.changed or run.flags.changed)
            if not comparison.compare_with_eager(
                self._invocation, traces, run.observer, effects, self._conversion.is_needed
            ):
                self._require_path_of_static_trace(run)
            kept = run.kept_on_weights
            if kept and not caches.is_cache(kept, self.samples(first)):
                raise UnsupportedError(
                    f"the model keeps state on a weight, in {kept[0].path}"
                    f"{run.observer.line_of(kept[0].path)}; keep it in an attribute of the module"
                )
            conditions = comparison.sizes_unlike_eager(self._invocation, traces)
            arguments = argument_forms.with_checks(self._invocation, first)
            answers = (*first.answers, *conditions)
            self._checked[first] = dataclasses.replace(first, arguments=arguments, answers=answers)
        return [self._checked[first], *traces[1:]]

    def _require_path_of_static_trace(self, run: PhaseRun) -> None:
        """Where eager cannot be rehearsed, compares the path with that of a static-size trace."""
        if not self._dims or self._conversion.is_needed:  # Staging takes more paths.
            return
        static = run.again()
        entry = PythonEntry(self._source, self._bound, {}, self._sizes, self._optional)
        entry._workarounds, entry._conversion = self._workarounds, self._conversion
        entry._invocation = self._invocation
        try:
            entry.trace(static)
            has_failed = False
        except IngotError:  # The path up to the failure may still show a difference.
            has_failed = True
        if not run.observer.took_same_path(static.observer, other_failed=has_failed):
            raise run.observer.divergence(static.observer)

    def _export_with_retries(self, run: PhaseRun) -> _Trace:
        while True:
            try:
                return self._export(run)
            except RetraceStop:
                pass
            except AutogradStop:
                self._invocation = dataclasses.replace(self._invocation, differentiates=True)
            except LooseWeightStop as stop:
                loose = (*self._workarounds.loose_weights, *stop.tensors)
                self._workarounds = dataclasses.replace(self._workarounds, loose_weights=loose)
            # Export runs the user's code, which may raise anything.
            except (Exception, StagingStop, FailedPath) as failure:
                error = failure.unwrapped() if isinstance(failure, FailedPath) else failure
                if (more := self._next_workarounds(run, error)) != self._workarounds:
                    self._workarounds = more
                elif run.needs_phases(error) or not self._conversion.learn(error):
                    # Restoring a dict hashes its keys again, but not at a line of the model's.
                    error = (torch_compat.hashed_a_size(error) and more.hashing) or error
                    raise self._conversion.explained(error) from error.__cause__

    def _next_workarounds(self, run: PhaseRun, error: BaseException) -> _Workarounds:
        enabled = self._workarounds
        if torch_compat.hashed_a_size(error):
            return dataclasses.replace(enabled, hashing=enabled.hashing or error)
        if run.observer.asked_if_traced and not enabled.admits_tracing:
            return dataclasses.replace(enabled, admits_tracing=True)
        if isinstance(error, control_buffers.ChangedBufferError):
            return dataclasses.replace(enabled, buffers=(), changes_buffers=True)
        if needs_values(error) and not enabled.changes_buffers and not run.needs(error):
            found = control_buffers.find_all(self._modules)
            read = (x for x in found if x.name in run.observer.names or x in enabled.buffers)
            return dataclasses.replace(enabled, buffers=tuple(read))
        return enabled

    def _export(self, run: PhaseRun) -> _Trace:
        enabled = self._workarounds
        literals = [x for x in enabled.buffers if x.memory not in run.varying]
        run.literals = {x.memory for x in literals}
        results: list[tuple[Structure, Regions | None]] = []

        def call(root: nn.Module, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
            torch_compat.record_frames(origins.frames_to_record)
            weights = _weights(root)
            run.real = {torch_compat.memory_id(weights[name]): x for name, x in real.items()}
            # A fake lacks the attributes that the user has set on the weight.
            tables = {id(vars(weights[name])): vars(x) for name, x in real.items()}
            for name, weight in real.items():
                vars(weights[name]).update(vars(weight) | vars(weights[name]))
            observer = Observer(
                TOLERATED, run.layout.places, enabled.admits_tracing, restores=Restoring.ELEMENTS
            )
            observer.listener = self._conversion
            fakes = list(root.get_submodule(_STORAGE).buffers())
            swap = FakeWeights(replaced, weights, observer.heap.tensors)
            as_operand = swap.replace if differentiates else lambda x: x
            with (
                control_buffers.as_literals(literals),
                uncaught_failures(),
                refusing_numpy(observer),
                KeepingSizes(),
                run.installed(observer, fakes),
                self._conversion.staging(observer.heap, as_operand, differentiates) as stager,
            ):
                stager.log.from_data |= stager.log.memories(inputs)
                run.flags = FlagUses(run.real, differentiates)
                with self._autograd(observer, swap), run.flags:
                    result, outputs, gradients = self._call(observer, inputs, weights)
                variables = run.collect()
                run.note_attributes_of_weights(tables)
                stager.log.require_fresh([*outputs, *variables])
                stager.log.require_separate(variables, run.given)
                run.uncacheable = stager.uncacheable(run.changed, run.unstorable)
            results.append((result, stager.marked_regions))
            return (*outputs, *variables, *gradients)

        def of_port(table: Mapping[Axis, Any], port: int) -> dict[int, Any]:
            return {axis: entry for (owner, axis), entry in table.items() if owner == port}

        examples = self._bound.arguments.tensors
        shapes = tuple(of_port(self._dims, port) for port in range(len(examples)))
        inputs = tuple(
            dynamic.placeholder_like(
                example, of_port(self._sizes, port), dynamic=bool(shapes[port])
            )
            for port, example in enumerate(examples)
        )
        buffers = {_STORAGE: [x.tensor for x in run.storage], _LOOSE: enabled.loose_weights}
        root = _Root(self._modules, buffers, call)
        real, differentiates = _weights(root), self._invocation.differentiates
        replaced = real if differentiates else {}
        run.replaced = set(map(id, replaced.values()))
        hashing = torch_compat.hashable_sizes() if enabled.hashing else contextlib.nullcontext()
        with (
            torch_compat.with_the_models_own_objects(),
            torch_compat.answers_about_sizes(self._conversion.note_guard) as answers,
            torch_compat.concrete_keys(sizes_too=False),
            hashing as hashed,
            self._conversion.installed(),
            _below_autograd() if differentiates else contextlib.nullcontext(),
        ):
            program = torch.export.export(
                root,
                inputs,
                dynamic_shapes=(shapes,) if self._dims else None,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        if hashed and (
            run.read_table_with_int_keys() or any(has_table_literal(x.code) for x in hashed)
        ):
            raise UnsupportedError(
                f"the model looks up a dynamic size in a dict or a set{place_of(hashed[0].stack)}; "
                "compare it with if, or make that axis static"
            )
        result, regions = results[-1]
        conditions = [x() for x in answers] + (regions.facts.implications if regions else [])
        conditions += torch_compat.dropped_equations(program)
        return _Trace(program, result, tuple(dict.fromkeys(conditions)), regions)

    @contextlib.contextmanager
    def _autograd(self, observer: Observer, swap: FakeWeights) -> Iterator[None]:
        if not self._invocation.differentiates:
            with WithoutAutograd():
                yield
            return
        with (
            swap,
            torch_compat.custom_function_arguments(swap.replace),
            torch_compat.recomputing_under(swap),
            torch_compat.transform_arguments(swap.replace),
            WithAutograd(observer, swap.replace, swap.place_of),
        ):
            yield

    def _call(
        self,
        observer: Observer,
        inputs: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        vectors: Sequence[Tensor] | None = None,
    ) -> tuple[Structure, list[Any], list[Tensor]]:
        """Returns the result's structure and leaves, and any cotangents and then gradients."""
        if (product := self._product) is None:
            return *self._invocation.call(observer, inputs), []
        leaves = product.leaves(inputs)
        result, outputs = self._invocation.call(observer, product.writable(leaves))
        by_path = {origins.user_path(name): x for name, x in reversed(list(weights.items()))}
        wanted = [*(leaves[x] for x in product.ports), *(by_path[x] for x in product.parameters)]
        vectors = marked_cotangents(outputs) if vectors is None else vectors
        gradients = observer.run(product.gradients, outputs, vectors, wanted)
        return result, outputs, [*vectors, *gradients]

    def _eager_gradients(self, *given: Tensor) -> tuple[Tensor, ...]:
        """Takes the inputs and then the cotangents."""
        count, observer = len(self._bound.arguments.tensors), eager_observer()
        weights = _weights(_Root(self._modules, {}, self._source))
        with observer.undoing(), torch.enable_grad():
            found = self._call(observer, given[:count], weights, given[count:])[2]
        return tuple(found[len(given) - count :])


@contextlib.contextmanager
def _below_autograd() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_compat.exporting_below_autograd(),
        facts.without_guards_on_one(),
    ):
        yield


def make_exported(
    program: ExportedProgram,
    arguments: Arguments,
    result: Structure,
    is_port: Sequence[bool],
    dims: Dims,
    paths: Sequence[Any],
    is_provisional: bool = False,
) -> Exported:
    made = program if is_provisional else functionalized(program)
    guards = (*torch_compat.guards_code(program), *torch_compat.guards_code(made))
    ranges = {**made.range_constraints, **program.range_constraints}
    unique = tuple(dict.fromkeys(guards))
    return Exported(made, arguments, result, tuple(is_port), dims, unique, tuple(paths), ranges)


def _weights(root: nn.Module) -> dict[str, Tensor]:
    parameters = dict(root.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(root.named_buffers(remove_duplicate=False))}


def _untie_unused(program: ExportedProgram, written: Sequence[Tensor]) -> None:
    """A tied weight is used under one name, but export will not write to it if it has others."""
    for spec, node in placeholders(program):
        tensor = program.state_dict.get(spec.target or "")
        if not node.users and any(tensor is x for x in written):
            program.state_dict[spec.target or ""] = copy.deepcopy(tensor)


def _written_weights(program: ExportedProgram) -> list[str]:
    """The names of the weights that a program mutates, found before it is functionalized."""
    weights = {node: spec.target for spec, node in placeholders(program) if spec.target}
    found: dict[str | None, None] = {}
    for node in program.graph.nodes:
        for target in torch_compat.written_arguments(node.target, node.args, node.kwargs):
            while isinstance(target, Node) and _is_alias(target):
                target = target.args[0]
            found[weights.get(target)] = None
    return [name for name in found if name]


def _is_alias(node: Node) -> bool:
    target = node.target
    is_view = torch_compat.returns_view(target) or torch_compat.mutates(target)
    return bool(node.args) and (is_view or target is operator.getitem)
