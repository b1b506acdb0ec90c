"""Imports the ATen graph of one segment, with its weights and its sizes as inputs."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from ingot import torch_compat
from ingot._jit.layouts import SymbolicLayout
from ingot._jit.vendor import FusibleBuilder, FusibleChooser
from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import TensorType
from ingot.ir.program import Binding, Entry, Signature
from ingot.ir.sizes import Symbol
from ingot.lower import arithmetic
from ingot.lower.devices import gpu_of
from ingot.lower.diagnostics import Problem
from ingot.lower.importer import Importer
from ingot.lower.lowering import RuntimeNumber
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import Chooser
from ingot.lower.symbolic import SizeTable
from ingot.lower.tensors import WeightTable
from ingot.torch_compat import number_dtype

IS_HANDLE, OWNER = "is_handle", "owner"
"""The `meta` key of a parameter that is a handle, and the handle's attribute for its object."""


@dataclass(frozen=True)
class Subgraph:
    """A graph whose parameters are tensors, and the meaning of the symbols in its sizes.

    A number arrives as a tensor of rank 0, and an object as its handle.
    """

    module: GraphModule
    table: SizeTable
    examples: Mapping[Symbol, int]
    reads_only_arguments: bool
    """Whether its parameters are all parameters of the whole graph too."""
    device: torch.device
    """The device of its results. A parameter from elsewhere, such as a number, is copied there."""
    measures: bool = False
    """Whether it may have sizes from data. No other segment could know them."""
    updates: Mapping[int, int] = field(default_factory=dict)
    """For each result that may be written over a parameter, the position of that."""


@dataclass(frozen=True)
class ImportedSubgraph:
    """A subgraph as a Graph, or the problems that prevented that.

    Its inputs are the tensors, an empty tensor whose shape passes each symbol, and any random seed.
    """

    entry: Entry | None
    problems: Mapping[Node, Problem]
    inputs: tuple[SymbolicLayout, ...] = ()
    outputs: tuple[SymbolicLayout, ...] = ()
    is_random: bool = False
    updates: Mapping[int, int] = field(default_factory=dict)
    """The results that are written over inputs. They are not among the `outputs`."""

    @property
    def has_data_sizes(self) -> bool:
        """Whether the size of a result is only known after the run."""
        return any(sizes.from_data(size) for x in self.outputs for size in x.type.shape)


def import_subgraph(
    subgraph: Subgraph, examples: Mapping[Symbol, int], policy: Policy
) -> ImportedSubgraph:
    builder, table, graph = Builder(), subgraph.table.copy(), subgraph.module.graph
    chooser: Chooser = policy
    if gpu_of(subgraph.device):
        builder, chooser = FusibleBuilder(), FusibleChooser(policy)
    inputs, arguments = [], list[Any]()
    for node in graph.find_nodes(op="placeholder"):
        example = node.meta["val"]
        if isinstance(example, torch.Tensor):
            inputs.append(SymbolicLayout.of(example, table))
            arguments.append(inputs[-1].read(builder))
        else:
            dtype = number_dtype(example)
            inputs.append(SymbolicLayout.of(torch.empty((), dtype=dtype, device="cpu"), table))
            arguments.append(RuntimeNumber(arithmetic.in_memory(builder, inputs[-1].read(builder))))
    bindings = []
    for symbol in examples:
        offset = max(0, -symbol.low)
        bindings.append(Binding(symbol, len(builder.params), 1, offset=offset))
        builder.param(TensorType(DType.bool, (0, symbol + offset)))
    importer = Importer(builder, chooser, WeightTable(), examples)
    importer.measures_results = subgraph.measures
    results = importer.run(subgraph.module, table, arguments)
    if importer.problems:
        return ImportedSubgraph(None, importer.problems)
    given = (node.meta["val"] for node in graph.output_node().all_input_nodes)
    tensors = (x if torch.is_tensor(x) else torch.empty((), dtype=number_dtype(x)) for x in given)
    outputs = [replace(SymbolicLayout.of(x, table), device=subgraph.device) for x in tensors]
    results = [x.value if isinstance(x, RuntimeNumber) else x for x in results]
    written = [layout.written(builder, x) for layout, x in zip(outputs, results, strict=True)]
    fitting = (
        x for x in subgraph.updates.items() if written[x[0]].type == builder.params[x[1]].type
    )
    pairs = [(at, port) for at, port in fitting if outputs[at].is_dense and not subgraph.measures]
    updates = dict(sorted(pairs, key=operator.itemgetter(1)))
    returned = [at for at in range(len(outputs)) if at not in updates]
    signature = Signature(
        "forward",
        tuple(f"input{number}" for number in range(len(builder.params))),
        tuple(f"output{number}" for number in range(len(returned))),
        updated=tuple(updates.values()),
        bindings=tuple(bindings),
        conditions=tuple(builder.conditions),
    )
    entry = Entry(signature, builder.finish([written[at] for at in (*returned, *updates)]))
    is_random = importer.draws.state is not None
    layouts = tuple(outputs[at] for at in returned)
    return ImportedSubgraph(entry, {}, tuple(inputs), layouts, is_random, updates)


def run_in_pytorch(
    subgraph: Subgraph, known: Mapping[Symbol, int], tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Runs a subgraph in PyTorch, with the same inputs and outputs as its native call."""
    graph, values = subgraph.module.graph, dict[Node, Any]()
    for node, tensor in zip(graph.find_nodes(op="placeholder"), tensors, strict=True):
        if node.meta.get(IS_HANDLE):
            values[node] = vars(tensor)[OWNER]()
        else:
            values[node] = tensor if torch.is_tensor(node.meta["val"]) else tensor.item()
    for node in graph.find_nodes(op="call_function", target=torch.sym_int):
        if not node.all_input_nodes:
            values[node] = sizes.evaluate(subgraph.table.size(node.meta["val"]), known.__getitem__)
    interpreter = Interpreter(subgraph.module)
    interpreter.extra_traceback = False
    with torch_compat.outside_traces():
        results = interpreter.run(initial_env=values)
    return [
        x if torch.is_tensor(x) else torch.tensor(x, dtype=number_dtype(x), device="cpu")
        for x in results
    ]
