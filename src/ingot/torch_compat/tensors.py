"""What a compiled call asks of real tensors, and of the modes that it runs in."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards as native_guards
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Also sets aside `vmap` and the other transforms."""
    with torch._C.DisableTorchFunction(), temporarily_clear_interpreter_stack():
        yield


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
    """Whether a mode, another tracer, `vmap` or forward-mode autograd is at work."""
    return (
        any(map(is_stand_in, tensors))
        or has_foreign_modes()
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


def has_foreign_modes() -> bool:
    """Whether a mode wants to see each operator. A default device does not."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    is_foreign = (not isinstance(mode, DeviceContext) for mode in modes)
    return bool(torch._C._len_torch_dispatch_stack()) or any(is_foreign)


def has_history(value: object) -> bool:
    """Whether a gradient would go on from a tensor, or be changed at it."""
    return isinstance(value, torch.Tensor) and bool(value.grad_fn or value._backward_hooks)


def tensor_attribute(function: Any) -> tuple[str | None, bool]:
    """If a function mode is given a method or a property: its name, and whether it is assigned."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        return getattr(getattr(descriptor, "fget", descriptor), "__name__", None), name == "__set__"
    return name if getattr(torch.Tensor, name, None) is function else None, False


def current_gpu() -> int:
    """Asking does not start CUDA."""
    return torch._C._cuda_getDevice() if torch.cuda._initialized else 0


SETTINGS: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch.is_autocast_enabled,  # Of CUDA.
    functools.partial(torch.is_autocast_enabled, "cpu"),
    torch._C._get_deterministic_algorithms,
    torch._C._len_torch_function_stack,
    functools.partial(getattr, torch.backends.mha, "_is_fastpath_enabled"),
    *[current_gpu] * torch.backends.cuda.is_built(),  # type: ignore[no-untyped-call]
    torch._C._get_tracing_state,
    functools.partial(getattr, torch.autograd.forward_ad, "_current_level"),
)
"""Each reads something that changes what a call does, or who must see it."""


def further_settings() -> list[Callable[[], object]]:
    """Those that matter only while `SETTINGS` are as they are now."""
    casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    dtypes = [functools.partial(torch.get_autocast_dtype, device) for device in casting]
    return [*dtypes, *[default_device] * bool(torch._C._len_torch_function_stack())]


NATIVE_LIBRARY: str = torch._C.__file__
THREAD_COUNT = "_ZN2at15get_num_threadsEv"
"""The symbol of `at::get_num_threads`, which first gives a new thread PyTorch's setting."""


empty_strided: Callable[..., torch.Tensor] = native_guards._empty_strided_cpu  # type: ignore[attr-defined]
same_memory: Callable[..., torch.Tensor] = native_guards._reinterpret_tensor  # type: ignore[attr-defined]
"""Takes a tensor, a shape, strides and an offset. Autograd does not see the result as a view."""


def current_stream(index: int) -> int:
    """The handle of this thread's stream on a GPU."""
    return torch._C._cuda_getCurrentRawStream(index)


def holders(storage: torch.UntypedStorage) -> int:
    """A count that rises with each tensor, and each reference from Python, that holds it."""
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)


def memory_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that have one storage, real or fake, for as long as that lives."""
    plain = unwrapped(tensor)
    is_dense = plain.layout is torch.strided and not torch.nn.parameter.is_lazy(plain)
    return int(plain.untyped_storage()._cdata) if is_dense else id(tensor)


def overlaps(tensor: torch.Tensor, array: Any) -> bool:
    """Whether a NumPy array starts within a tensor's storage."""
    storage = tensor.untyped_storage()
    return bool(array.size and 0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes())


class TensorMark:
    """How a real tensor is now: to autograd, in its shape, and if asked in its elements."""

    def __init__(self, tensor: torch.Tensor, with_elements: bool) -> None:
        self._tensor = tensor
        with without_function_modes(), _disable_current_modes():
            is_dense = is_ordinary(tensor) and tensor.layout is torch.strided
            self._is_real = is_dense and not is_stand_in(tensor) and not tensor.is_meta
            if self._is_real:
                self._alias = tensor.detach()
                self._elements = _bytes_of(tensor).clone() if with_elements else None
                self._version = None if tensor.is_inference() else tensor._version
                self._leaf = (tensor.requires_grad, tensor.grad) if tensor.is_leaf else None
                self._hooks = dict(tensor._backward_hooks or {})

    def restore(self) -> None:
        tensor = self._tensor
        with without_function_modes(), _disable_current_modes():
            if not self._is_real:
                return
            if not tensor.is_set_to(self._alias):
                tensor.data = self._alias
            if self._elements is not None and not torch.equal(_bytes_of(tensor), self._elements):
                _bytes_of(tensor).copy_(self._elements)
            if self._leaf is not None and not tensor.is_leaf and not tensor._is_view():
                tensor.detach_()
            if self._leaf is not None and tensor.is_leaf:
                if tensor.requires_grad != self._leaf[0]:
                    tensor.requires_grad_(self._leaf[0])
                if tensor.grad is not self._leaf[1]:
                    tensor.grad = self._leaf[1]
            for key in (tensor._backward_hooks or {}).keys() - self._hooks.keys():
                del tensor._backward_hooks[key]  # type: ignore[union-attr]
            if self._version is not None and tensor._version != self._version:
                torch._C._autograd._unsafe_set_version_counter((tensor,), (self._version,))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def is_fake_class(value: object) -> bool:
    return value is FakeTensor or value is functional_tensor.FunctionalTensor


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Sets aside those of whoever called, such as a checkpoint that counts what is saved."""
    autograd, hooks = torch._C._autograd, []
    while has_saved_tensor_hooks():
        hooks.append(autograd._top_saved_tensors_default_hooks(True))
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)
