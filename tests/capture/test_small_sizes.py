"""Dynamic sizes of 0 and 1 behave as in eager, and cost no code where the model is the same."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.artifacts.file.layout import read_file
from ingot.ir.text import program_text
from tests.helpers.support import Interpreted, assert_matches_eager, assert_same, import_source

ROWS, COLUMNS = Dim("rows", min=0, max=8), Dim("columns", min=1, max=8)
SHAPES = [(rows, columns) for rows in (0, 1, 2, 5) for columns in (1, 2, 3)]


def names(program):
    return [entry.signature.name for entry in program.entries]


DIFFERENT = {
    "equal": lambda x: x.clone() if x.shape[0] == 1 else x - x.sum(0),
    "more": lambda x: x * 2 if x.shape[1] > 1 else x,
    "truth": lambda x: x + 1 if x.shape[0] else x.new_ones(2, 2),
    "positive": lambda x: x.sum() / x.shape[0] if x.shape[0] > 0 else x.sum() - 1,
    "both": lambda x: -x if x.shape == (1, 1) else x,
    "numel": lambda x: -x if x.numel() == 1 else x,
    "product": lambda x: -x if x.shape[0] * x.shape[1] == 2 else x,
    "max": lambda x: x.sum() + 1 / max(x.shape[0], 1),
    "min": lambda x: x.sum() + min(x.shape[0], 1),
    "ratio": lambda x: x * 3 if x.shape[1] / 3 < 0.5 else x,
    "squeeze": lambda x: x.squeeze(),
    "squeeze and back": lambda x: x.squeeze(1).reshape(x.shape) + 1,
    "rank": lambda x: x * x.squeeze().dim(),
    "text": lambda x: -x if str(x.shape[0]) == "1" else x,
    "size of a slice": lambda x: x.sum() + x[:-1].shape[0],
    "slice": lambda x: x[:2].sum(0),
    "slice as the result": lambda x: x[:, 1:][:2] * 2,
    "returned size": lambda x: (x.squeeze(0), x.shape[0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENT)
def test_each_size_gives_what_eager_does(name):
    function = DIFFERENT[name]
    model = Interpreted(import_source(function, torch.ones(4, 3), ({0: ROWS, 1: COLUMNS},)))
    for shape in SHAPES:
        x = torch.randn(shape)
        assert_same(model(x), function(x), str(shape))


def test_the_runtime_picks_the_specialization(tmp_path):
    module = nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)).eval()
    function = lambda x: module(x).squeeze()  # noqa: E731
    shapes, others = ({0: Dim("n", min=1, max=8)},), [(torch.randn(n, 3),) for n in (1, 3, 1, 1, 2)]
    program = assert_matches_eager(function, others[0], dynamic_shapes=shapes, other_inputs=others)
    assert names(program) == ["forward", "@n=1 forward"]
    ingot.build(function, others[0], dynamic_shapes=shapes, out=tmp_path / "both")
    ingot.build(lambda x: module(x), others[0], dynamic_shapes=shapes, out=tmp_path / "one")
    model = ingot.load(tmp_path / "both")
    assert model(others[0][0].numpy()).shape == () and "@" not in repr(model)
    with pytest.raises(ingot.InputError, match="expected 1 to 8"):
        model(torch.ones(9, 3))
    weights = (read_file(tmp_path / x / "model.ingot") for x in ("both", "one"))
    assert len({file.sizes[b"WGHT"] for file in weights}) == 1
    assert ingot.verify(function, others[1], dynamic_shapes=shapes).passed


def test_a_question_that_changes_nothing_costs_nothing():
    def asking(x):
        is_causal = x.shape[0] > 1 and x.shape[1] > 1 and x.dtype is torch.int8
        return (x.tril() if is_causal else x).exp()

    texts = [
        program_text(import_source(f, torch.ones(4, 3), ({0: ROWS, 1: COLUMNS},)).program)
        for f in (asking, lambda x: x.exp())
    ]
    assert len({"".join(line.partition("#")[0] for line in x.splitlines()) for x in texts}) == 1


def test_what_eager_refuses_stays_an_error():
    def checked(x):
        if x.shape[0] < 2:
            raise ValueError("too short")
        return x

    model = Interpreted(import_source(checked, torch.ones(4), ({0: ROWS},)))
    with pytest.raises(ingot.InputError, match="rows >= 2"):
        model(torch.ones(1))


def test_a_result_that_is_nested_in_another_way_is_an_error():
    function = lambda x: x if x.shape[0] == 1 else (x, x + 1)  # noqa: E731
    with pytest.raises(ingot.InputError, match="rows != 1"):
        Interpreted(import_source(function, torch.ones(4), ({0: ROWS},)))(torch.ones(1))


def test_an_exported_program_is_traced_again():
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(2, keepdim=True).squeeze())

    module = Pooled(3, 2)
    program = torch.export.export(module, (torch.ones(4, 3, 2),), dynamic_shapes=({0: COLUMNS},))
    model = Interpreted(import_source(program))
    for x in torch.randn(1, 3, 2), torch.randn(2, 3, 2):
        assert_same(model(x), module(x).detach())


def test_state_is_shared_with_a_specialization():
    class Smoother(nn.Module):
        last = None

        def forward(self, x):
            spread = x.std() if x.shape[0] > 1 else x.sum()
            self.last = spread if self.last is None else self.last + spread
            return x * self.last

    calls = [(torch.randn(n),) for n in (1, 3, 1, 2)]
    assert_matches_eager(Smoother(), calls[0], dynamic_shapes=({0: COLUMNS},), other_inputs=calls)


def test_gradients_follow():
    function, shapes = DIFFERENT["equal"], ({0: COLUMNS},)
    model = ingot.compile(function, torch.ones(4, 3), dynamic_shapes=shapes, gradients="inputs")
    for rows in (1, 3):
        x, vector = torch.randn(rows, 3, requires_grad=True), torch.randn(rows, 3)
        (expected,) = torch.autograd.grad(function(x), x, vector)
        assert_same(model["forward_vjp"](x.detach(), vector)["inputs"]["x"], expected)


def test_a_trace_whose_shapes_disagree_at_a_small_size_does_not_serve_it():
    def function(x, y):
        return x.unfold(0, 1, 2) @ y

    y = torch.randn(5, 33, 1, 1)
    model = Interpreted(import_source(function, (torch.ones(9, 33, 4), y), ({0: Dim.AUTO}, None)))
    for x in torch.randn(10, 33, 4), torch.randn(1, 33, 4):
        assert_same(model(x, y), function(x, y))
