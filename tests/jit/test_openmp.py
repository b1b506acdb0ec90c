"""Segments on PyTorch's own threads."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ingot
from ingot import torch_compat
from ingot._jit.openmp import openmp_threads_for
from tests.helpers.support import assert_same


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="PyTorch has no OpenMP")
def test_only_segments_on_large_tensors_take_them():
    assert openmp_threads_for(2, 10**6)
    assert not openmp_threads_for(3, 10**6) and not openmp_threads_for(2, 9)


def chain(x, rows):
    for _ in range(12):
        x = (x @ x.T / 20).softmax(1)[rows]
    return x


def test_pytorch_has_its_threads_back_after_many_kernels_and_after_a_failure():
    fast, x, rows = ingot.jit(chain, fallback=False), torch.randn(300, 300), torch.randperm(300)
    for _ in range(3):
        assert_same(fast(x, rows), chain(x, rows))
    with pytest.raises(ingot.InputError, match="out of bounds"):
        fast(x, rows + 1)
    assert not ctypes.CDLL(torch_compat.NATIVE_LIBRARY).omp_in_parallel()
    assert_same(fast(x, rows), chain(x, rows))


def test_from_several_threads_with_any_setting_and_after_a_fork():
    fast, x = ingot.jit(torch.sigmoid, fallback=False), torch.randn(500, 500)
    expected = fast(x)
    with ThreadPoolExecutor(3) as callers:
        assert_same(list(callers.map(fast, [x] * 6)), [expected] * 6)
    torch.set_num_threads(1)
    assert_same(fast(x), expected)
    torch.set_num_threads(2)
    compiled = fast(x).numpy()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int((fast(x).numpy() != compiled).any()))
    assert os.waitpid(child, 0)[1] == 0
    assert fast.specializations[0].hits == 8


def test_another_thread_keeps_to_the_setting_of_pytorch():
    fast, x = ingot.jit(torch.sigmoid, fallback=False), torch.randn(500, 500)
    fast(x), fast(x)
    torch.set_num_threads(1)

    def threads_started():
        before = set(os.listdir("/proc/self/task"))
        fast(x)
        return set(os.listdir("/proc/self/task")) - before

    with ThreadPoolExecutor(1) as caller:
        assert not caller.submit(threads_started).result()
