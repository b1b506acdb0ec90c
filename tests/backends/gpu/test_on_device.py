"""What only a real GPU can show: streams, captured graphs, and that no call waits."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import ingot
from tests.helpers.jit import DOORS, assert_agrees
from tests.helpers.support import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
doors = pytest.mark.parametrize("door", DOORS)


class Network(nn.Module):
    def __init__(self, dropped=0.0):
        super().__init__()
        self.tokens, self.norm, self.dropped = nn.Embedding(50, 64), nn.LayerNorm(64), dropped
        self.inner, self.outer = nn.Linear(64, 128), nn.Linear(128, 50)

    def forward(self, ids, labels):
        hidden = functional.gelu(self.inner(self.norm(self.tokens(ids))))
        logits = self.outer(functional.dropout(hidden, self.dropped))
        return functional.cross_entropy(logits, labels)


def training_step(module, call, batch):
    optimizer = torch.optim.SGD(module.parameters(), 0.1, fused=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = call(*batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def captured(step):
    """Warms up for three steps, and gives a function that replays one."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        result = step()

    def replay():
        graph.replay()
        return result.clone()

    return replay


def new_batch():
    return [torch.randint(50, (96,), device="cuda") for _ in range(2)]


@doors
def test_a_training_step_with_autocast_and_a_scaler_is_captured(door, one_gpu):
    eager, batch = Network().cuda(), new_batch()
    source = copy.deepcopy(eager)
    replay = captured(training_step(source, DOORS[door](source), batch))
    reference, launches = training_step(eager, eager, batch), one_gpu.launches
    for _ in range(3):
        reference()
    for _ in range(20):
        batch[1].copy_(batch[0].random_(50) % 7)
        assert_same(replay(), reference(), rtol=1e-2, atol=1e-2)
    assert one_gpu.launches == launches > 0
    assert_same(dict(source.state_dict()), dict(eager.state_dict()), rtol=1e-2, atol=1e-2)


@doors
def test_each_replay_draws_anew_and_reports_its_fault(door, one_gpu):
    fast, (ids, labels) = DOORS[door](Network(dropped=0.5).cuda()), new_batch()
    with torch.no_grad():
        replay = captured(lambda: fast(ids, labels))
    assert len({replay().item() for _ in range(5)}) == 5
    ids[3] = 50
    replay()
    with pytest.raises(ingot.InputError, match="index 50 is out of bounds"):
        ingot.synchronize()


@doors
def test_a_call_never_waits(door, one_gpu):
    fast, batch = DOORS[door](Network(dropped=0.1).cuda()), new_batch()
    for _ in range(3):
        fast(*batch).backward()
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    (slept := torch.cuda.Event()).record()
    fast(*batch).backward()
    assert not slept.query()


@doors
def test_the_current_stream_of_any_thread(door, one_gpu):
    fast, x = DOORS[door](lambda x, scale: x.softmax(0) * scale), torch.zeros(8, device="cuda")
    scale, stream, found = torch.tensor(8.0), torch.cuda.Stream(), []
    fast(x, scale), fast(x, scale), torch.cuda.synchronize()

    def later():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            x[1:].fill_(-torch.inf)
            found.append(fast(x, scale).cpu())

    (thread := threading.Thread(target=later)).start()
    thread.join()
    assert found[0].tolist() == [8.0, *[0.0] * 7]


@doors
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_layers_beside_the_vendors_libraries(door, dtype, one_gpu):
    layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True)
    image = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.AdaptiveAvgPool2d((4, 8))
    eager = nn.Sequential(*image, nn.GroupNorm(2, 8), nn.Flatten(2), layer, nn.RMSNorm(32)).cuda()
    is_narrow = dtype is torch.bfloat16
    tolerances = {"rtol": 0.1, "atol": 1.0} if is_narrow else {"rtol": 1e-3, "atol": 1e-3}
    fast = DOORS[door](eager)
    with torch.autocast("cuda", torch.bfloat16, enabled=is_narrow):
        assert_agrees(fast, eager, lambda: [torch.randn(4, 3, 10, 18, device="cuda")], **tolerances)
    assert one_gpu.launches


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
@doors
def test_a_device_that_is_not_the_current_one(door):
    def function(x):
        return (x.sin() * 2).to("cuda:0").softmax(0)

    assert_agrees(DOORS[door](function), function, lambda: [torch.randn(9, 5, device="cuda:1")])
