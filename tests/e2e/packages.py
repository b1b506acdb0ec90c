"""Programs as their packages ship them, on other inputs than the example: `make packages`."""

import importlib.util
from pathlib import Path

import gymnasium
import pytest
import torch
import torch_geometric.nn
import torchdiffeq
import transformers
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.export import Dim

import ingot
from benchmarks import detectors
from tests.helpers.support import assert_same


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def agrees(source, example, calls, dynamic_shapes=None, tolerance=1e-5):
    model = ingot.compile(source, example, dynamic_shapes=dynamic_shapes)
    for inputs in calls:
        assert_same(model(*inputs), source(*inputs), rtol=tolerance, atol=tolerance)


@torch.no_grad()
def test_silero_streams_and_resets():
    file = Path(importlib.util.find_spec("silero_vad").origin).parent / "data/silero_vad.jit"
    script, twin = torch.jit.load(file), torch.jit.load(file)
    model = ingot.compile(
        {"forward": script.forward, "reset": script.reset_states},
        {"forward": (torch.randn(1, 512), 16000), "reset": ()},
    )
    for step in range(60):
        if step == 40:
            model["reset"]()
            twin.reset_states()
        chunk = torch.randn(1, 512) / 10 + (torch.arange(512) * step / 200).sin()
        assert_same(model(chunk, 16000), twin(chunk, 16000), rtol=1e-4, atol=1e-5)


def detections(found):
    """A row for each. Rounding may swap two whose scores are nearly equal, so they are matched."""
    (only,) = found
    return torch.cat([only["boxes"] / 320, only["scores"][:, None], only["labels"][:, None]], 1)


@pytest.mark.parametrize("make", [lambda x: detectors.ssdlite(x, 500), detectors.faster_rcnn])
@torch.no_grad()
def test_a_detector_goes_from_an_image_to_boxes(make):
    example = torch.rand(3, 320, 320)
    model = ingot.compile(detector := make(example), ([example],))
    counts = set()
    for contrast in 1, 0.9, 1.2, 0.6:
        images = [(torch.rand(3, 320, 320) - 0.5) * contrast + 0.5]
        ours, theirs = detections(model(images)), detections(detector(images))
        assert ours.shape == theirs.shape
        counts.add(len(ours))
        if len(ours):
            distances = torch.cdist(ours, theirs, p=torch.inf)
            assert max(distances.amin(0).max(), distances.amin(1).max()) < 1e-5
    assert max(counts) >= 100


@pytest.mark.parametrize("layer", [torch_geometric.nn.GCNConv, torch_geometric.nn.GATConv])
def test_a_graph_layer_takes_any_graph(layer):
    def graph(nodes, edges):
        return torch.randn(nodes, 8), torch.randint(nodes, (2, edges))

    axes = {0: Dim("nodes", min=1, max=999)}, {1: Dim("edges", min=1, max=9999)}
    agrees(layer(8, 4).eval(), graph(10, 30), [graph(20, 70), graph(5, 3), graph(1, 1)], axes)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_solver_integrates(method):
    field = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))

    def solve(start, times):
        return torchdiffeq.odeint(lambda _, y: field(y), start, times, method=method)

    def problem(scale):
        return torch.randn(3, 2) * scale, torch.linspace(0, scale, 6)

    agrees(solve, problem(1), [problem(0.5), problem(3)], tolerance=1e-4)


@pytest.mark.parametrize(
    "actions", [gymnasium.spaces.Discrete(3), gymnasium.spaces.Box(-1, 1, (2,))]
)
def test_a_policy_acts(actions):
    policy = ActorCriticPolicy(gymnasium.spaces.Box(-9, 9, (4,)), actions, lambda _: 1e-3).eval()
    example, *calls = [(torch.randn(2, 4), True) for _ in range(4)]
    agrees(policy, example, calls)


def test_longformer_attends_globally_to_any_tokens():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "attention_window": 8, "vocab_size": 99}
    config = transformers.LongformerConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)

    def tokens(*globally):
        mask, is_global = torch.ones(2, 30).long(), torch.zeros(2, 30).long()
        mask[1, -4:], is_global[:, globally] = 0, 1
        return torch.randint(3, 99, (2, 30)), mask, is_global

    agrees(
        transformers.LongformerModel(config).eval(), tokens(0), [tokens(0, 5), tokens(), tokens(3)]
    )
