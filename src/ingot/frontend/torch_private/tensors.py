"""What a compiled call asks of real tensors, and of the modes that it runs in."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards as native_guards
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._device import DeviceContext

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def is_stand_in(value: object) -> bool:
    if isinstance(value, FakeTensor | functional_tensor.FunctionalTensor):
        return True
    if not isinstance(value, torch.Tensor):
        return False
    if torch._is_functional_tensor(value):
        return True
    return (inner := unwrapped(value)) is not value and is_stand_in(inner)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What lies under the wrappers of `vmap` and the other transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


@contextlib.contextmanager
def errors_about_values() -> Iterator[list[Exception]]:
    """Collects those that say that a stand-in has no values, whoever catches them."""
    made: list[Exception] = []

    def noting(initialize: Callable[..., None]) -> Callable[..., None]:
        def note(error: Exception, *args: Any, **kwargs: Any) -> None:
            initialize(error, *args, **kwargs)
            made.append(error)

        return note

    with contextlib.ExitStack() as undo:
        for kind in (GuardOnDataDependentSymNode, DataDependentOutputException):
            undo.callback(setattr, kind, "__init__", kind.__init__)
            setattr(kind, "__init__", noting(kind.__init__))  # noqa: B010
        yield made


@contextlib.contextmanager
def stand_in_attributes(attributes: Mapping[str, object]) -> Iterator[None]:
    """Overrides what the tensors that export hands to a model inherit."""
    with contextlib.ExitStack() as undo:
        for name, attribute in attributes.items():
            assert name not in vars(FakeTensor)
            setattr(FakeTensor, name, attribute)
            undo.callback(delattr, FakeTensor, name)
        yield


def is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested


def is_transforming(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether another tracer, `vmap` or forward-mode autograd is at work."""
    return (
        any(map(is_stand_in, tensors))
        or get_proxy_mode() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test for as many tensors with the same metadata, under the same dispatch keys."""
    unknown: Any = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return native_guards.TensorGuards(*tensors, **unknown).check


def default_device() -> torch.device | None:
    """None unless one has been set."""
    if not (depth := torch._C._len_torch_function_stack()):
        return None
    modes = map(torch._C._get_function_stack_at, reversed(range(depth)))
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def current_gpu() -> int:
    """Asking does not start CUDA."""
    return torch._C._cuda_getDevice() if torch.cuda._initialized else 0


SETTINGS: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch.is_autocast_enabled,  # Of CUDA.
    functools.partial(torch.is_autocast_enabled, "cpu"),
    functools.partial(torch.get_autocast_dtype, "cpu"),
    functools.partial(torch.get_autocast_dtype, "cuda"),
    torch._C._get_deterministic_algorithms,
    default_device,
    *[current_gpu] * torch.backends.cuda.is_built(),  # type: ignore[no-untyped-call]
    torch._C._is_tracing,
    functools.partial(getattr, torch.autograd.forward_ad, "_current_level"),
)
"""Each reads something that changes what a call does, or who must see it."""


NATIVE_LIBRARY: str = torch._C.__file__


empty_strided: Callable[..., torch.Tensor] = native_guards._empty_strided_cpu  # type: ignore[attr-defined]
same_memory: Callable[..., torch.Tensor] = native_guards._reinterpret_tensor  # type: ignore[attr-defined]
"""Takes a tensor, a shape, strides and an offset. Autograd does not see the result as a view."""


def current_stream(index: int) -> int:
    """The handle of this thread's stream on a GPU."""
    return torch._C._cuda_getCurrentRawStream(index)


def holders(storage: torch.UntypedStorage) -> int:
    """A count that rises with each tensor, and each reference from Python, that holds it."""
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)
