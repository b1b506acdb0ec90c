"""Programs with branches, loops and sizes from data: built, packed, and seen through the tools."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from benchmarks.control_flow import Decoder, Suppression
from ingot.cli.application import execute
from tests.helpers.support import assert_same


def boxes(count, spread=4):
    corner = torch.rand(count, 2) * spread
    return torch.cat([corner, corner + 1 + torch.rand(count, 2)], 1), torch.rand(count)


class EarlyExits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(6, 6) for _ in range(24)), nn.Linear(6, 3)

    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            x = x + layer(x).tanh()
            chances = self.head(x).softmax(-1)
            if chances.max() > 0.8:
                return chances, torch.tensor(depth)
        return chances, torch.tensor(-1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in "abc")

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            if len(rows) == 0:
                continue
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return out


def log_density(centre, action):
    return torch.distributions.Normal(centre, action.exp()).log_prob(action)


def decoder_inputs(diagonal):
    mask = torch.full((5, 5), -torch.inf).triu(diagonal)
    return torch.randn(5, 2, 8), torch.randn(7, 2, 8), mask


def rows(most):
    return {0: Dim("rows", min=1, max=most)}


CASES = {
    # With 600 boxes kept, the list outgrows the room that it gets at first.
    "suppression": lambda: (
        Suppression(),
        [boxes(20), boxes(1), boxes(2), boxes(200), boxes(600, spread=999)],
        (rows(600),) * 2,
    ),
    "decoder": lambda: (Decoder(), [(torch.randn(1, 8),) for _ in range(6)], None),
    "exits": lambda: (EarlyExits(), [(x * torch.randn(6),) for x in (1, 0.1, 3, 9, 0.5)], None),
    "experts": lambda: (Experts(), [(torch.randn(x, 4),) for x in (6, 1, 2, 64)], (rows(64),)),
    "distribution": lambda: (log_density, [(torch.randn(3), torch.randn(3)) for _ in "ab"], None),
    "causal mask": lambda: (
        nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 1).eval(),
        list(map(decoder_inputs, (1, 3, 5))),
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_program_is_right_when_built_and_when_packed(name, tmp_path):
    torch.manual_seed(0)
    source, calls, axes = CASES[name]()
    ingot.build(source, calls[0], dynamic_shapes=axes, out=tmp_path / "built")
    ingot.pack(source, calls[0], dynamic_shapes=axes, out=tmp_path / "packed.ingot")
    assert not execute(["runtime", str(tmp_path / "packed.ingot"), "-o", str(tmp_path / "runtime")])
    packed = ingot.load(tmp_path / "packed.ingot", runtime=tmp_path / "runtime")
    with torch.no_grad():
        for inputs in calls:
            for model in ingot.load(tmp_path / "built"), packed:
                assert_same(model(*inputs), source(*inputs), rtol=1e-4, atol=1e-5)


def halved_or_squared(x):
    if x.sum() > 0:
        while x.max() > 10:
            x = x / 2
        return x.exp()
    return x * x


@pytest.mark.slow
def test_verify_names_the_branches_that_no_input_took():
    report = ingot.verify(halved_or_squared, (torch.ones(32),))
    assert report.passed and any("false branch" in x and "x.sum() > 0" in x for x in report.untaken)
    assert any("x.max() > 10" in x for x in report.untaken) and "No input ran" in str(report)
    others = [(-torch.ones(32),), (torch.ones(32) * 50,)]
    report = ingot.verify(halved_or_squared, (torch.ones(32),), inputs=others)
    assert report.passed and not report.untaken


@pytest.mark.slow
def test_explain_and_profile_show_the_lines_inside_branches():
    for tool in ingot.explain, ingot.profile:
        assert "exp" in str(tool(halved_or_squared, (torch.ones(32) * 50,)))
