"""Sources, interfaces, weights and state, as capture sees them."""

import collections
import dataclasses
import functools
import logging
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from ingot import FormatError, IngotError, InputError, UnsupportedError
from ingot.ir.primitives import Constant
from ingot.ir.text import program_text
from tests.helpers.support import (
    Interpreted,
    assert_matches_eager,
    assert_rejects,
    assert_same,
    import_source,
)

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Scores:
    logits: torch.Tensor
    extra: torch.Tensor | None = None


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += self.layer(x)
        return self.total * 2

    def peek(self):
        return self.layer(self.total)


def weights_of(entry):
    return [node.op.weight for node in entry.graph.walk() if isinstance(node.op, Constant)]


def saved(program, path):
    torch.export.save(program, path)
    return path


@pytest.mark.slow
def test_nested_and_frozen_values_keep_their_structure():
    def f(batch, pair, scale, mode, nothing):
        x = batch["x"] + batch["rest"][1] * scale
        return {"sum": [x, None, 3], "pair": Pair(pair.high, mode), 7: Scores(x), "top": x.max(0)}

    batch = {"x": torch.randn(2), "rest": [2.5, torch.randn(2)]}
    inputs = batch, Pair(torch.ones(1), torch.zeros(1)), 2, "fast", None
    signature = assert_matches_eager(f, inputs).entries[0].signature
    assert signature.inputs == ("batch_x", "batch_rest_1", "pair_low", "pair_high")
    assert signature.outputs == (
        "sum_0",
        "pair_low_2",
        "output_7_logits",
        "top_values",
        "top_indices",
    )
    assert_rejects(f, inputs, (*inputs[:2], 3, "fast", None))


def test_arguments_by_name_follow_the_signature():
    def f(a, b, skipped=1.0, c=None, *, d, **more):
        return a - b * skipped + c * d + more["e"]

    inputs = {name: torch.randn(2) for name in "edcba"}
    assert_matches_eager(f, inputs)
    convention = import_source(f, inputs).conventions["forward"]
    assert [name for name, _ in convention.parameters] == list("abcde")
    assert convention.positional == 2


@pytest.mark.parametrize("example", [torch.ones(2), [torch.ones(2)], np.ones(2, np.float32)])
def test_a_single_example_needs_no_tuple(example):
    assert_same(Interpreted(import_source(torch.neg, example))(torch.ones(2)), -torch.ones(2))


def test_one_tensor_as_two_examples_makes_two_inputs():
    x = torch.randn(3)
    assert_matches_eager(lambda a, b: a - 2 * b, (x, x), other_inputs=[(x, torch.randn(3))])


def test_inputs_weights_and_repeats_as_outputs():
    layer = nn.Linear(2, 2)
    assert_matches_eager(lambda x: (x, layer.bias.detach(), x, x + 1), (torch.randn(2),))


def test_no_inputs_and_no_outputs():
    assert_matches_eager(lambda: torch.arange(3) * 2, ())

    def f(x):
        x.add_(1)

    assert_matches_eager(f, (torch.randn(2),))


def test_numbers_read_from_tensors():
    def f(x, n):
        count, mean = n.item(), x.max().item()
        return x * mean + count // -2, count % 3, mean / 2, count > 2, torch.full((2,), count)

    x = torch.randn(4)
    assert_matches_eager(f, (x, torch.tensor(7)), other_inputs=[(-x, torch.tensor(-4))])


def test_assertions_on_data_are_checked():
    def f(x, n):
        torch._check(n.item() == 3)
        torch._assert_async((x > 0).all(), "x must be positive")
        return x + n.item()

    good = torch.ones(2), torch.tensor(3)
    assert_matches_eager(f, good)
    assert_rejects(f, good, (torch.ones(2), torch.tensor(4)))
    assert_rejects(f, good, (-torch.ones(2), torch.tensor(3)))


def test_mutated_inputs():
    def f(kept, changed):
        changed[1:].mul_(kept[0])
        return changed.sum()

    program = assert_matches_eager(f, (torch.randn(3), torch.randn(3, 2).T))
    assert program.entries[0].signature.updated == (1,)


def test_mutation_through_an_alias_that_eager_may_or_may_not_copy():
    def f(x):
        y = x * 2
        same, copied = y.contiguous(), y.T.contiguous()
        y.relu_()
        return same, copied

    assert_matches_eager(f, (torch.randn(3, 2),))


def test_buffers_become_state_and_the_module_is_left_alone():
    module, x = Counter(), torch.randn(3)
    program = assert_matches_eager(module, (x,), other_inputs=[(x,), (-x,)])
    assert [weight.name for weight in program.entries[0].signature.state] == ["total"]
    assert not module.total.any() and module.training and module.layer.weight.requires_grad


def test_batch_norm_in_training_updates_its_statistics():
    batches = [(torch.randn(4, 3),) for _ in range(2)]
    program = assert_matches_eager(nn.BatchNorm1d(3), batches[0], other_inputs=batches)
    assert len(program.entries[0].signature.state) == 3


def test_assigning_to_a_buffer_changes_the_state():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(2))

        def forward(self, x):
            oldest, self.second, self.first = self.second, self.first, x * 2
            return oldest

    later = [(torch.randn(2),) for _ in range(3)]
    assert_matches_eager(nn.Sequential(Delay()), (torch.randn(2),), other_inputs=later)


def test_modules_that_a_function_reaches_through_a_container():
    layers = {"all": [nn.Linear(2, 2), nn.BatchNorm1d(2).eval()]}
    assert_matches_eager(lambda x: layers["all"][1](layers["all"][0](x)), (torch.randn(3, 2),))


def test_entry_points_share_weights_and_state():
    module, x = Counter(), torch.randn(3)
    scaled = functools.partial(lambda m, x: m(x * 2), module)
    source = {"step": module, "peek": module.peek, "scaled": scaled}
    captured = import_source(source, {"step": (x,), "scaled": (x,)})
    step, peek, _ = captured.program.entries
    assert step.signature.state == peek.signature.state and not peek.signature.updated
    assert weights_of(step) == weights_of(peek)
    model = Interpreted(captured)
    with torch.no_grad():
        actual = model["step"](x), model["scaled"](x), model["peek"]()
        assert_same(actual, (module(x), scaled(x), module.peek()))


def test_files_of_one_module_share_state(tmp_path):
    x, module = torch.randn(3), Counter()
    modules = {"a": module, "b": module, "other": Counter()}
    files = {
        n: saved(torch.export.export(m, (x,)), tmp_path / f"{n}.pt2") for n, m in modules.items()
    }
    a, b, other = (entry.signature.state for entry in import_source(files).program.entries)
    assert a == b != other


@pytest.mark.parametrize("from_file", [False, True])
def test_tied_weights_are_one_and_equal_weights_are_two(from_file, tmp_path):
    module = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    module[1].weight = module[0].weight
    module[2].weight = nn.Parameter(module[0].weight.clone())
    inputs = (torch.randn(1, 2),)
    source = saved(torch.export.export(module, inputs), tmp_path / "m.pt2") if from_file else module
    weights = set(weights_of(import_source(source, inputs).program.entries[0]))
    assert len(weights) == 2 and "2.weight" in {weight.name for weight in weights}


def test_weights_are_not_copied():
    layer = nn.Linear(4, 4, bias=False).bfloat16()
    (weight,) = weights_of(import_source(layer, torch.ones(4).bfloat16()).program.entries[0])
    assert weight.array.ctypes.data == layer.weight.data_ptr()
    assert not weight.array.flags.writeable


def test_state_that_overlaps_another_buffer_is_refused():
    module = Counter()
    module.register_buffer("head", module.total[:2])
    with pytest.raises(UnsupportedError, match="shares memory"):
        import_source(lambda x: module(x)[:2] + module.head, torch.ones(3))


@pytest.mark.parametrize("from_file", [False, True])
def test_exported_programs_keep_their_interface(from_file, tmp_path):
    class Module(Counter):
        def forward(self, x, gain, *, extra):
            x.mul_(gain)
            return {"y": super().forward(x) + extra["bias"], "gain": gain, "none": None}

    module, kwargs = Module(), {"extra": {"bias": torch.randn(3)}}
    program = torch.export.export(module, (torch.randn(3), 2), kwargs)
    before = str(program)
    model = Interpreted(import_source(saved(program, tmp_path / "m.pt2") if from_file else program))
    ours, theirs = torch.ones(3), torch.ones(3)
    with torch.no_grad():
        for _ in range(2):
            assert_same((model(ours, 2, **kwargs), ours), (module(theirs, 2, **kwargs), theirs))
    assert str(program) == before
    with pytest.raises(InputError, match="gain"):
        model(ours, 3, **kwargs)


def test_grad_mode_and_autocast_regions():
    def f(x, w):
        with torch.enable_grad():
            y = x + 1
        with torch.autocast("cpu", torch.bfloat16):
            return y @ w, y * 2

    class Module(nn.Module):
        def forward(self, x, w):
            with torch.no_grad():
                x = x * 2
            return f(x, w)

    inputs = torch.randn(2, 3), torch.randn(3, 2)
    assert_matches_eager(f, inputs)
    model = Interpreted(import_source(torch.export.export(Module(), inputs)))
    assert_same(model(*inputs), Module()(*inputs))


def test_transformer_layers_avoid_their_fused_eager_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_matches_eager(layer, {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding})


def test_origins_name_the_operator_the_line_and_the_module():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x):
            return self.act(x)

    (node,) = import_source(nn.Sequential(Block()), torch.ones(2)).program.entries[0].graph.nodes
    line = Block.forward.__code__.co_firstlineno + 1
    assert node.origin.operator == "aten.tanh.default"
    assert node.origin.line == f"test_capture.py:{line}: return self.act(x)"
    assert node.origin.module == "0.act"


def test_a_function_has_source_lines_too():
    def f(x):
        return torch.nn.functional.relu(x)

    nodes = import_source(f, torch.ones(2)).program.entries[0].graph.nodes
    assert nodes[-1].origin.line.endswith(": return torch.nn.functional.relu(x)")


def test_capture_is_deterministic():
    module = Counter()
    first, second = (program_text(import_source(module, torch.ones(3)).program) for _ in range(2))
    assert first == second


@pytest.mark.slow
def test_a_long_chain_needs_no_deep_recursion():
    def f(x):
        for _ in range(600):
            x = x.T + 1
        return x

    assert_matches_eager(f, (torch.zeros(2, 3),))


def sorts_by_data(x):
    return sorted(x)[0]


@pytest.mark.parametrize(
    ("source", "inputs", "error", "text"),
    [
        (sorts_by_data, torch.ones(2), UnsupportedError, r"test_capture.py:\d+ .*index a tensor"),
        (nn.Linear(3, 1), torch.ones(2), IngotError, "cannot capture"),
        (nn.Linear(3, 1), None, IngotError, "missing a required argument"),
        (lambda x: object(), torch.ones(2), UnsupportedError, "output is a object"),
        (lambda x: x, ([set()],), UnsupportedError, r"x\[0\] is a set"),
        (
            lambda x: x + 1,
            torch.ones(2).to(torch.float8_e5m2),
            UnsupportedError,
            "input 'x'.*float8",
        ),
        (nn.Linear(2, 1, device="meta"), torch.ones(2), IngotError, "meta|with data"),
        (nn.GELU(), torch.arange(2), UnsupportedError, "dtypes either .*'Long'"),
        (lambda x: x & x, torch.ones(2), UnsupportedError, "dtypes either .*'Float'"),
        (lambda x: x.index_select(0, x), torch.ones(2), UnsupportedError, "dtypes either"),
        (lambda x: torch.rand_like(x), torch.arange(2), IngotError, "only floats|cannot capture"),
        (nn.Linear(3, 1), torch.ones(2), IngotError, r"input is float32\[2\]"),
        (nn.Linear(3, 1), [(1, 3)], IngotError, "input is of type tuple"),
        (nn.Linear(3, 1), np.array([None]), IngotError, "dtype object"),
        (nn.Linear, None, IngotError, "not its class"),
        (nn.Linear(3, 1).state_dict(), None, IngotError, "load_state_dict"),
        (3, None, IngotError, "not int"),
        ({}, None, IngotError, "empty"),
        ({"a b": torch.neg}, None, IngotError, "identifier"),
        ({"a": torch.neg}, (torch.ones(1),), IngotError, "dict by entry point"),
    ],
)
def test_failures_are_one_quiet_error(source, inputs, error, text, capfd):
    with warnings.catch_warnings(), pytest.raises(error, match=text):
        warnings.simplefilter("error")
        import_source(source, inputs)
    assert capfd.readouterr() == ("", "")
    assert logging.root.manager.disable == logging.NOTSET


@pytest.mark.parametrize("damage", ["missing", "folder", "empty", "cut", "flipped", "checkpoint"])
def test_bad_files(damage, tmp_path, capfd):
    layer, path = nn.Linear(8, 8), tmp_path / "bad.pt2"
    data = saved(torch.export.export(layer, (torch.ones(8),)), tmp_path / "good.pt2").read_bytes()
    at = data.index(layer.weight.detach().numpy().tobytes())
    contents = {"empty": b"", "cut": data[:-500], "flipped": data[:at] + b"xx" + data[at + 2 :]}
    if damage in contents:
        path.write_bytes(contents[damage])
    elif damage == "folder":
        path.mkdir()
    elif damage == "checkpoint":
        torch.save(layer.state_dict(), path)
    with pytest.raises(FormatError, match=r"bad\.pt2") as raised:
        import_source(path)
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_a_mapping_that_was_registered_without_names_keeps_its_keys():
    class Output(collections.OrderedDict):
        pass

    torch.utils._pytree.register_pytree_node(
        Output, lambda x: ([*x.values()], [*x]), lambda x, keys: Output(zip(keys, x, strict=True))
    )
    captured = import_source(lambda x: Output(sample=x + 1), (torch.randn(2),))
    assert "sample" in program_text(captured.program)


def test_a_model_may_convert_a_layer_only_to_what_it_is():
    class Router(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            self.layer, self.dtype = nn.Linear(3, 2), dtype

        def forward(self, x):
            self.layer = self.layer.to(self.dtype)
            return self.layer(x.to(self.dtype))

    assert_matches_eager(Router(torch.float32), (torch.randn(4, 3),))
    with pytest.raises(UnsupportedError, match="converts the weights of a module"):
        import_source(Router(torch.float64), (torch.randn(4, 3),))


def test_a_key_from_the_text_of_a_tensor_is_refused_with_a_remedy():
    scales = {"expert_0": 2, "expert_1": 3}
    with pytest.raises(UnsupportedError, match=r"text of a tensor at test_capture.*index a list"):
        import_source(lambda x: x * scales[f"expert_{x.argmax()}"], (torch.randn(2),))
