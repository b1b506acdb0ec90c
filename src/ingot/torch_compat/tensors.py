"""Queries and snapshots of tensors, and of the modes and settings that a call runs under."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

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
    """Disables function modes, and also `vmap` and the other functorch transforms."""
    with torch._C.DisableTorchFunction(), temporarily_clear_interpreter_stack():
        yield


def is_fake(value: object) -> bool:
    if isinstance(value, FakeTensor | functional_tensor.FunctionalTensor):
        return True
    if not isinstance(value, torch.Tensor):
        return False
    if torch._is_functional_tensor(value):
        return True
    return (inner := unwrapped(value)) is not value and is_fake(inner)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `vmap` and the other functorch transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


@contextlib.contextmanager
def errors_about_values() -> Iterator[list[Exception]]:
    """Records each data-dependent error as it is made, even if it is caught. All versions."""
    made: list[Exception] = []

    def noting(initialize: Callable[..., None]) -> Callable[..., None]:
        def note(error: Exception, *args: Any, **kwargs: Any) -> None:
            initialize(error, *args, **kwargs)
            made.append(error)

        return note

    with contextlib.ExitStack() as undo:
        for kind in (GuardOnDataDependentSymNode, DataDependentOutputException):
            undo.enter_context(mock.patch.object(kind, "__init__", noting(kind.__init__)))
        yield made


@contextlib.contextmanager
def fake_tensor_attributes(attributes: Mapping[str, Any]) -> Iterator[None]:
    """Overrides attributes of the fake tensors that export gives a model. All versions."""
    with mock.patch.multiple(FakeTensor, **attributes):
        yield


def is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested


def is_transforming(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a mode, another tracer, `vmap` or forward-mode autograd is active."""
    return (
        any(map(is_fake, tensors))
        or _has_foreign_modes()
        or get_proxy_mode() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast check that other tensors have the metadata and the dispatch keys of these."""
    unknown: Any = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return native_guards.TensorGuards(*tensors, **unknown).check


def default_device() -> torch.device | None:
    """The device of `torch.set_default_device` or `with device`; None if there is none."""
    if not (depth := torch._C._len_torch_function_stack()):
        return None
    modes = map(torch._C._get_function_stack_at, reversed(range(depth)))
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def _has_foreign_modes() -> bool:
    """Whether a mode needs to see each operator. The mode of a default device does not."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    is_foreign = (not isinstance(mode, DeviceContext) for mode in modes)
    return bool(torch._C._len_torch_dispatch_stack()) or any(is_foreign)


def belongs_to_transform(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` made it, as a leaf of its own to differentiate by."""
    return bool(torch._C._functorch.is_gradtrackingtensor(tensor))


ASSIGNS_DATA = ("set_", "shallow_copy_data_")
"""What Dynamo calls for an assignment to `.data`, before 2.14 and since."""
BASE_ATTRIBUTE, RAW_GRADIENT_ATTRIBUTE, VERSION_ATTRIBUTE = "_base", "_grad", "_version"


def tensor_attribute(function: Any) -> tuple[str | None, bool]:
    """The name of the method or property that a function mode got, and whether it is being set."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        return getattr(getattr(descriptor, "fget", descriptor), "__name__", None), name == "__set__"
    return name if getattr(torch.Tensor, name, None) is function else None, False


def keeps_grad_mode(function: Any, args: Sequence[Any]) -> bool:
    """Whether a call sets the grad mode to what it is already."""
    return function is torch._C._set_grad_enabled and args[0] is torch.is_grad_enabled()


def current_gpu() -> int:
    """The index of the current GPU, found without initializing CUDA."""
    return torch._C._cuda_getDevice() if torch.cuda._initialized else 0


SETTINGS: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch.is_autocast_enabled,  # Of CUDA.
    functools.partial(torch.is_autocast_enabled, "cpu"),
    torch._C._get_deterministic_algorithms,
    torch._C._len_torch_function_stack,
    functools.partial(getattr, torch.backends.mha, "_is_fastpath_enabled"),
    *([current_gpu] if torch.backends.cuda.is_built() else []),  # type: ignore[no-untyped-call]
    torch._C._get_tracing_state,
    functools.partial(getattr, torch.autograd.forward_ad, "_current_level"),
)
"""Each reads a global setting that changes what a call does, or who must see its operators."""


def further_settings() -> list[Callable[[], object]]:
    """The extra settings that matter given the current values of `SETTINGS`."""
    casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    dtypes = [functools.partial(torch.get_autocast_dtype, device) for device in casting]
    return [*dtypes, default_device] if torch._C._len_torch_function_stack() else [*dtypes]


NATIVE_LIBRARY: str = torch._C.__file__
THREAD_COUNT = "_ZN2at15get_num_threadsEv"
"""The symbol of `at::get_num_threads`, which also applies PyTorch's setting to a new thread."""


empty_strided: Callable[..., torch.Tensor] = native_guards._empty_strided_cpu  # type: ignore[attr-defined]
same_memory: Callable[..., torch.Tensor] = native_guards._reinterpret_tensor  # type: ignore[attr-defined]
"""Takes a tensor, a shape, strides and an offset. Autograd does not see the result as a view."""


def current_stream(index: int) -> int:
    """The handle of this thread's stream on a GPU."""
    return torch._C._cuda_getCurrentRawStream(index)


def storage_references(storage: torch.UntypedStorage) -> int:
    """A reference count of a storage, from both tensors and Python."""
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)


def count_writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def write_counts(values: Sequence[object]) -> list[int]:
    return [count_writes(x) for x in values if isinstance(x, torch.Tensor)]


note_writes: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version
"""Tells autograd that these tensors have been written."""


def uncounted_writes(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """On exit, restores the versions of these tensors."""
    counted = tuple(x for x in tensors if not x.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(counted)  # type: ignore[attr-defined]


def memory_id(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage, real or fake, for as long as that storage lives."""
    plain = unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        is_dense = plain.layout is torch.strided and not torch.nn.parameter.is_lazy(plain)
        return int(plain.untyped_storage()._cdata) if is_dense else id(tensor)


def overlaps(tensor: torch.Tensor, array: Any) -> bool:
    """Whether a NumPy array starts within a tensor's storage."""
    storage = tensor.untyped_storage()
    return bool(array.size and 0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes())


class TensorMark:
    """A snapshot of a real tensor: its autograd state, its shape, and optionally its elements."""

    def __init__(self, tensor: torch.Tensor, with_elements: bool) -> None:
        self._tensor = tensor
        with without_function_modes(), _disable_current_modes():
            is_dense = is_ordinary(tensor) and tensor.layout is torch.strided
            self._is_real = is_dense and not is_fake(tensor) and not tensor.is_meta
            if self._is_real:
                self._alias = tensor.detach()
                self._elements = _bytes_of(tensor).clone() if with_elements else None
                self._version = None if tensor.is_inference() else tensor._version
                self._leaf = (tensor.requires_grad, tensor.grad) if _is_leaf(tensor) else None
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
            if self._leaf is not None and not tensor._is_view() and not tensor.is_leaf:
                tensor.detach_()
            if self._leaf is not None and _is_leaf(tensor):
                if tensor.requires_grad != self._leaf[0]:
                    tensor.requires_grad_(self._leaf[0])
                if tensor.grad is not self._leaf[1]:
                    tensor.grad = self._leaf[1]
            for key in (tensor._backward_hooks or {}).keys() - self._hooks.keys():
                del tensor._backward_hooks[key]  # type: ignore[union-attr]
            if self._version is not None and tensor._version != self._version:
                torch._C._autograd._unsafe_set_version_counter((tensor,), (self._version,))


def _is_leaf(tensor: torch.Tensor) -> bool:
    """`is_leaf` raises for a view that was made under `no_grad`, once it has been written."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def is_fake_class(value: object) -> bool:
    return value is FakeTensor or value is functional_tensor.FunctionalTensor


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Suspends the caller's hooks, such as those of a checkpoint that counts saved tensors."""
    autograd, hooks = torch._C._autograd, []
    while has_saved_tensor_hooks():
        hooks.append(autograd._top_saved_tensors_default_hooks(True))
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)
