"""A Model pickles and copies with its state, and works in a process that has nothing else."""

import collections
import copy
import dataclasses
import gc
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ingot
from examples import echo
from ingot.cli.application import execute
from ingot.runtime.model import program_of, threads_of
from tests.helpers.support import exports_objects

X = torch.arange(3.0)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    pair: Pair


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(3, 3), nn.Buffer(torch.zeros(3))

    @torch.no_grad()
    def forward(self, x):
        self.total += self.layer(x)
        return Result(self.total + 0, Pair(x - 1, x + 1))


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def out_of_band(model):
    buffers = []
    data = pickle.dumps(model, 5, buffer_callback=buffers.append)
    assert buffers
    return pickle.loads(data, buffers=buffers)


@pytest.fixture(scope="module")
def compiled():
    module = Total().eval()
    return module, ingot.compile(module, (X,), threads=3)


@pytest.mark.parametrize("duplicate", [pickled, out_of_band, copy.copy, copy.deepcopy])
def test_a_copy_goes_on_from_the_same_state_by_itself(duplicate, compiled):
    eager, model = copy.deepcopy(compiled[0]), compiled[1]
    model.reset()
    first = eager(X)
    model(X)
    twin, second = duplicate(model), eager(X)
    for each in (twin, model):
        result = each(X)
        assert (type(result), type(result.pair)) == (Result, Pair)
        torch.testing.assert_close(vars(result), vars(second))
    twin.reset()
    torch.testing.assert_close(twin(X).total, first.total)
    assert threads_of(twin) == 3 and program_of(twin) is program_of(model)


@exports_objects
def test_objects_and_the_seed_travel():
    module, sound = echo.Echo(delay=8), torch.randn(8)
    model = ingot.compile(lambda x: (module(x), torch.rand(4)), (sound,))
    model(sound), module(sound)
    following = pickled(model)
    draws = []
    for each in (following, copy.copy(model)):
        torch.manual_seed(1)
        draws.append(each(sound)[1])
    assert torch.equal(*draws)
    model.seed(5)
    (echoed, drawn), (_, expected) = pickled(model)(sound), model(sound)
    torch.testing.assert_close(echoed, module(sound))
    assert torch.equal(drawn, expected)


WORKER = """
import pickle, sys
sys.modules["torch"] = None
models, x = pickle.load(sys.stdin.buffer)
pickle.dump([model(x) for model in models], sys.stdout.buffer)
"""


def test_a_worker_needs_no_files_torch_or_compiler(compiled, tmp_path):
    eager, model = copy.deepcopy(compiled[0]), compiled[1]
    model.reset()
    ingot.build(eager, (X,), out=tmp_path / "out", name="net")
    assert execute(["runtime", str(tmp_path / "out"), "--generic-only", "-o", f"{tmp_path}/r"]) == 0
    in_runtime = ingot.load(tmp_path / "out/net.ingot", runtime=tmp_path / "r")
    models = [model, ingot.load(tmp_path / "out"), in_runtime]
    shutil.rmtree(tmp_path / "out"), shutil.rmtree(tmp_path / "r")
    for each in (*models, eager):
        each(X)
    noisy = ingot.compile(lambda x: x + torch.rand(3), (X,))
    done = subprocess.run(
        [sys.executable, "-c", WORKER],
        input=pickle.dumps(([*models, noisy], X.numpy()), 2),
        env={**os.environ, "PATH": "", "CC": "none", "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    *results, noise = pickle.loads(done.stdout)
    expected = eager(X)
    for result in results:
        np.testing.assert_allclose(result["total"], expected.total, atol=1e-5)
        np.testing.assert_allclose(result["pair"].high, expected.pair.high)
    assert len(results) == 3 and np.all(abs(noise - X.numpy() - 0.5) <= 0.5)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_pool_maps_a_model_and_unpickling_piles_nothing_up():
    layer, rows = nn.Linear(3, 2).requires_grad_(False), torch.randn(5, 3)
    model = ingot.compile(layer, (X,))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.map(model, rows.numpy(), chunksize=1)
    np.testing.assert_allclose(found, layer(rows), atol=1e-5)

    data, original = pickle.dumps(model), weakref.ref(program_of(model))
    del model, pool
    gc.collect()
    assert original() is None
    libraries, programs = set(), weakref.WeakSet()
    for _ in range(5):
        twin = pickle.loads(data)
        torch.testing.assert_close(twin(X), layer(X))
        libraries.add(program_of(twin).library), programs.add(program_of(twin))
        del twin
        gc.collect()
        assert not programs
    assert len(libraries) == 1


@pytest.mark.slow
def test_the_dask_example_gives_eagers_embeddings(monkeypatch):
    from distributed import Client

    from examples import batch_embedding
    from tests.helpers.architectures import TEXT, make_model, small

    def tokenizer(lines, **_):
        ids = np.array([[ord(x) % 60 + 1 for x in line] + [0] * (9 - len(line)) for line in lines])
        return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}

    lines = [f"{7**n}" for n in range(10)]
    tokens = {name: torch.tensor(x) for name, x in tokenizer(lines).items()}
    module = make_model("BertModel", small(TEXT, num_hidden_layers=1)).requires_grad_(False)
    model = ingot.compile(module, {name: x[:5] for name, x in tokens.items()}, threads=1)
    monkeypatch.syspath_prepend(Path(batch_embedding.__file__).parents[1])
    with batch_embedding.local_cluster(1) as cluster, Client(cluster) as client:
        found = batch_embedding.embed_all(client, model, tokenizer, lines, batch=5)
        assert list(client.run(lambda: "torch" in sys.modules).values()) == [False]
    sums = (module(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    np.testing.assert_allclose(found, nn.functional.normalize(sums), atol=1e-5)
