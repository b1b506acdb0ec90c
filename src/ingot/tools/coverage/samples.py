"""Invents calls of an operator from its schema, so that its support can be tried without a model.

Every axis has the same size, which satisfies most operators. Each argument has a few guesses, and
PyTorch's inference of shapes judges their combinations, the likeliest first.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ingot import torch_compat
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.lowering import OpOverload
from ingot.torch_compat import SchemaParameter, Tracer

_SIZE = 3
_RANKS = (2, 4, 3, 5, 1)
_MOST_ATTEMPTS = 400
_MOST_DEPARTURES = 3
"""How many arguments of a call may differ from their first guess."""


@dataclass(frozen=True)
class Operand:
    """A placeholder for a tensor in a sample."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def _cube(rank: int, dtype: torch.dtype = torch.float32) -> Operand:
    return Operand((_SIZE,) * rank, dtype)


_GIVEN: Mapping[str, Mapping[str, Any]] = {
    "_embedding_bag": {"weight": _cube(2), "indices": _cube(1, torch.int64)},
    "_local_scalar_dense": {"self": _cube(0)},
    "item": {"self": _cube(0)},
    "index_select": {"index": _cube(1, torch.int64)},
    "select_scatter": {"self": _cube(2), "src": _cube(1)},
    "embedding_dense_backward": {"grad_output": _cube(2), "indices": _cube(1, torch.int64)},
    "col2im": {"self": Operand((2, 9)), "output_size": (3, 3)},
    "grid_sampler": {"input": _cube(4), "grid": Operand((3, 3, 3, 2))},
    "grid_sampler_2d": {"input": _cube(4), "grid": Operand((3, 3, 3, 2))},
    "native_group_norm": {"input": _cube(3)},
    "native_group_norm_backward": {
        **dict.fromkeys(("grad_out", "input"), _cube(3)),
        **dict.fromkeys(("mean", "rstd"), Operand((3, 1))),
    },
    "native_layer_norm_backward": dict.fromkeys(("mean", "rstd"), Operand((3, 1))),
    "split_with_sizes": {"split_sizes": (1, 2)},
    "convolution_backward": {"grad_output": Operand((3, 3, 1, 1)), "input": _cube(4)},
    "as_strided": {"stride": (1, 3)},
    "empty_strided": {"stride": (1, 3)},
    **{
        f"{kind}_cell": dict.fromkeys(("w_ih", "w_hh"), Operand((gates * _SIZE, _SIZE)))
        for kind, gates in (("gru", 3), ("lstm", 4))
    },
    **{
        kind: {
            "num_layers": 1,
            "input": _cube(3),
            "data": _cube(2),
            "batch_sizes": _cube(1, torch.int64),
            "hx": (Operand((1, _SIZE, _SIZE)),) * 2
            if kind == "lstm"
            else Operand((1, _SIZE, _SIZE)),
            "params": (Operand((gates * _SIZE, _SIZE)),) * 2,
        }
        for kind, gates in (("gru", 3), ("lstm", 4), ("rnn_tanh", 1), ("rnn_relu", 1))
    },
    **{f"nll_loss2d{x}": {"target": _cube(3, torch.int64)} for x in ("", "_forward")},
    **{
        f"nll_loss{kind}_backward": {
            **dict.fromkeys(("grad_output", "total_weight"), _cube(0)),
            "target": _cube(rank, torch.int64),
        }
        for kind, rank in (("", 1), ("2d", 3))
    },
    **{
        f"{kind}_pad{rank}d_backward": {"grad_output": Operand((3, 3, *(5,) * rank))}
        for kind in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    **{
        f"fractional_max_pool{rank}d": {
            "random_samples": Operand((3, 3, rank)),
            "output_size": (2,) * rank,
        }
        for rank in (2, 3)
    },
    **dict.fromkeys(
        ("lu_solve", "linalg_lu_solve", "lu_unpack"),
        dict.fromkeys(("pivots", "LU_pivots"), _cube(1, torch.int32)),
    ),
    **{f"view_as_complex{x}": {"self": Operand((3, 2))} for x in ("", "_copy")},
    **{f"glu{x}": {"self": Operand((3, 6))} for x in ("", "_backward")},
    "affine_grid_generator": {"theta": Operand((3, 2, 3)), "size": (3, 3, 3, 3)},
    "ctc_loss": {"log_probs": _cube(3), "targets": _cube(2, torch.int64)},
    "thnn_conv2d": {"kernel_size": (3, 3)},
    "empty_permuted": {"size": (3, 3), "physical_layout": (1, 0)},
    "istft": {"self": _cube(2, torch.complex64), "n_fft": 4},
    "one_hot": {"self": _cube(1, torch.int64), "num_classes": 3},
    "segment_reduce": {"lengths": _cube(1, torch.int64)},
    "_int_mm": dict.fromkeys(("self", "mat2"), _cube(2, torch.int8)),
}
"""Arguments that guessing would not find, by the operator's name without its overload."""

# Names of parameters, or parts of names, that hint at what an argument must be.
_INDICES = {"index", "indices", "offsets", "repeats", "sorter"}
_MASKS = {"mask", "condition"}
_PER_CHANNEL = ("bias", "running_", "save_", "offsets", "boundaries", "window", "vec")
_COUNTS = {"groups", "group", "step", "reduction", "stride", "dilation", "kernel_size"}
_ZEROS = ("dim", "mode", "padding", "index", "start", "offset", "normalization", "axis")
_STRINGS = {
    "mode": "constant reflect replicate circular reduced complete r",
    "pad_mode": "constant reflect",
    "padding": "same valid",
    "reduce": "sum add prod multiply mean amax amin max min",
    "rounding_mode": "floor trunc",
    "approximate": "none tanh",
    "ord": "fro nuc",
    "p": "fro nuc",
    "interpolation": "linear lower higher midpoint nearest",
    "norm": "forward ortho",
    "equation": "ij,jk->ik ij,ij->ij ii,jk->k ij->j",
    "UPLO": "L U",
    "indexing": "ij xy",
}


def samples(operator: OpOverload) -> Iterator[BoundCall]:
    """Yields calls that PyTorch accepts, with an `Operand` for each tensor. There may be none."""
    tracer = Tracer()
    for call in _candidates(operator):
        try:
            results = leaves(tracer.call(lambda x: x.apply(operator), [with_tensors(call, tracer)]))
        except Exception:  # A meta function may reject a wrong guess with any error.
            continue
        sizes = [x.numel() for x in results if isinstance(x, torch.Tensor)]
        if not sizes or not all(isinstance(size, int) and size == 0 for size in sizes):
            yield call


def _candidates(operator: OpOverload) -> Iterator[BoundCall]:
    """Yields guesses at a valid call, the likeliest first."""
    by_rank, counts = _guesses_by_rank(operator), range(_MOST_DEPARTURES + 1)
    combinations = (x for count in counts for each in by_rank for x in _departing(each, count))
    return (BoundCall.bind(operator, x, {}) for x in itertools.islice(combinations, _MOST_ATTEMPTS))


def _guesses_by_rank(operator: OpOverload) -> list[list[Sequence[Any]]]:
    """For each rank, the guesses for each argument."""
    parameters = torch_compat.parameters(operator)
    given = _GIVEN.get(operator.overloadpacket.__name__, {})
    return [
        [(given[p.name],) if p.name in given else _guesses(operator, p, rank) for p in parameters]
        for rank in _ranks(operator)
    ]


def with_tensors(call: BoundCall, tracer: Tracer) -> BoundCall:
    """Replaces each `Operand` with a fake tensor."""

    def tensor(leaf: object) -> object:
        return tracer.tensor(leaf.shape, leaf.dtype) if isinstance(leaf, Operand) else leaf

    return call.map(tensor)


def runs_eagerly(call: BoundCall) -> bool:
    """Whether eager accepts the call too. Shape inference lets some invalid calls through."""

    def tensor(leaf: object) -> object:
        if not isinstance(leaf, Operand):
            return leaf
        is_square = leaf.shape[-2:] == (_SIZE, _SIZE)  # It may have to be positive definite.
        values = torch.full(leaf.shape, 0.25) + (torch.eye(_SIZE) / 2 if is_square else 0)
        return values.to(leaf.dtype)

    try:
        call.map(tensor).apply(call.operator)
    except Exception:  # A kernel may reject a wrong guess with any error.
        return False
    return True


def _ranks(operator: OpOverload) -> Sequence[int]:
    """The ranks to try. A name with 2d in it implies two axes besides the batch and channels."""
    name = operator.overloadpacket.__name__
    hinted = [n + 2 for n in (1, 2, 3) if f"{n}d" in name]
    if "conv" in name or "attention" in name:
        hinted.append(4)
    return hinted[:1] or _RANKS


def _departing(guesses: Sequence[Sequence[Any]], count: int) -> Iterator[tuple[Any, ...]]:
    """The combinations in which exactly `count` arguments depart from their first guess."""
    for changed in itertools.combinations(range(len(guesses)), count):
        yield from itertools.product(
            *(x[1:] if at in changed else x[:1] for at, x in enumerate(guesses))
        )


def _guesses(operator: OpOverload, parameter: SchemaParameter, rank: int) -> Sequence[Any]:
    name, kind = parameter.name, parameter.type
    if parameter.default is not None:
        return (parameter.default,)
    if kind.startswith("Optional["):
        inner = kind.removeprefix("Optional[")[:-1]
        if parameter.keyword_only and inner != "String":
            return (None,)
        others = of_type(operator, parameter, inner, rank)
        is_needed = name in ("min", "output_size", "bias_sizes") or name.startswith("running_")
        return (*others, None) if is_needed else (None, *others[:2])
    return of_type(operator, parameter, kind, rank)


def of_type(
    operator: OpOverload, parameter: SchemaParameter, kind: str, rank: int
) -> Sequence[Any]:
    name = parameter.name
    match kind:
        case "Tensor":
            return _tensors(operator, name, rank)
        case "List[Tensor]" if name == "bins":
            return [(_cube(1),) * _SIZE]
        case "List[Tensor]":
            return [(x, x) for x in _tensors(operator, name, rank)]
        case "List[Optional[Tensor]]":
            return [(_cube(1, torch.int64),)]
        case "List[Int]" | "List[SymInt]":
            return _lists(parameter, rank)
        case "List[Number]":
            return [(2,), (2,) * rank]
        case "List[Bool]":
            return [(True,) * (parameter.length or 1), (True, False, False)]
        case "Int" | "SymInt":
            if name in _COUNTS or name in ("dim1", "dim2"):
                return (1, 0)
            is_zero = any(part in name for part in _ZEROS) and "size" not in name
            return (0, 1) if is_zero else (_SIZE, 1, 2)
        case "Float":
            return (2.0, 0.5) if "dist" in str(operator) else (0.5, 2.0)
        case "Number":
            return {"start": (0,), "min": (0,)}.get(name, (2, 0.5))
        case "Bool":
            return (False, True)
        case "String":
            return _STRINGS.get(name, "none").split()
        case "ScalarType":
            return (torch.float64, torch.float32)
    return {"DeviceObj": (torch.device("cpu"),), "Layout": (torch.strided,)}.get(kind, (None,))


def _tensors(operator: OpOverload, name: str, rank: int) -> Sequence[Operand]:
    packet = operator.overloadpacket.__name__
    dtype = torch.float32
    if name in _INDICES or packet.strip("_").startswith(("bitwise_", "gcd", "lcm")):
        dtype = torch.int64
    elif name in _MASKS or packet.endswith("_true"):
        dtype = torch.bool
    elif "_c2" in packet:
        dtype = torch.complex64
    is_vector = name.startswith(_PER_CHANNEL) or (name == "weight" and "norm" in packet)
    ranks = dict.fromkeys((1 if is_vector else rank, 1, max(rank - 1, 1), 0))
    other = (_cube(1, torch.int64), _cube(rank, torch.int64), _cube(rank, torch.complex64))
    if name == "start":
        return [_cube(0, torch.int64)]
    if name.endswith("_lengths"):
        return [_cube(1, torch.int64)]
    return (*(_cube(each, dtype) for each in ranks), *other)


def _lists(parameter: SchemaParameter, rank: int) -> Sequence[tuple[int, ...]]:
    name, count = parameter.name, parameter.length or max(rank - 2, 1)
    if name in _COUNTS:
        return [(1,) * count]
    if "pad" in name:
        is_margin = name == "pad" or count == 2 * (rank - 2)
        return [(1,) * max(count, 2)] if is_margin else [(0,) * count, (1,) * count]
    if name.endswith("_lengths"):
        return [(_SIZE,) * _SIZE]
    if name in ("source", "destination"):
        return [(0,)]
    if name.startswith("dim") or name == "axis":
        return [(rank - 1,), tuple(reversed(range(rank)))]
    whole = name in ("size", "shape", "repeats", "input_size", "input_sizes", "sizes")
    lengths = (rank, 1) if whole else (1,) if name == "bias_sizes" else (count, rank)
    return [(_SIZE,) * length for length in lengths]
