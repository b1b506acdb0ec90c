"""What the observer must know about PyTorch's own Python code."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import cond, while_loop
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import _trace
from torch.fx.experimental.proxy_tensor import PythonKeyTracer, _ModuleStackTracer
from torch.nn.modules import module

GLOBAL_HOOKS: tuple[dict[int, Any], ...] = tuple(
    table
    for name, table in vars(module).items()
    if name.startswith(("_global_forward", "_global_backward")) and name.endswith("_hooks")
)
"""The tables of the hooks that run when any module is called."""

SCRIPT_MODULE = "torch.jit._script"

STATE_METHODS = ("state_dict", "_load_from_state_dict")

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts that `Module.__getattr__` searches."""

DERIVED_ATTRIBUTES = ("_flat_weights", "_flat_weight_refs")
"""A recurrent layer derives these from its parameters, so they are not state."""

PURE = tuple(
    f"torch.{name}"
    for name in """
    _C.TensorBase _C._VariableFunctionsClass _C._nn _C._fft _C._linalg _C._special _C._sparse
    _C._nested _C._FunctionBase _C._functorch _C._has_torch_function _C._has_torch_function_unary
    _C._has_torch_function_variadic _C._log_api_usage_once _C._len_torch_dispatch_stack
    _C._are_functorch_transforms_active _C._infer_size _C.Generator.device _C._SDPBackend
    Size dtype device finfo iinfo return_types _VF _tensor _ops _library _refs
    _prims _prims_common _decomp _subclasses _functorch _higher_order_ops _jit_internal _lowrank
    _lobpcg _linalg_utils _dynamo.decorators _dynamo.eval_frame _dynamo.external_utils _compile
    _dynamo.mutation_guard _get_sym_math_fn
    _export.non_strict_utils _check _check_with _check_is_size _check_index _check_value _check_type
    _assert _check_tensor_all _utils SymInt SymFloat SymBool sym_int sym_float sym_max sym_min
    sym_not sym_ite sym_sum sym_sqrt typename amp cpu.amp cuda.amp cuda.memory.empty_cache cuda.nvtx
    autograd.backward autograd.function autograd.grad
    autograd.grad_mode autograd.functional autograd.forward_ad
    autograd.profiler.record_function compiler export fft functional fx jit._builtins jit._trace
    jit._async jit._isinstance jit.annotate jit.isinstance linalg masked nested nn.attention
    nn.functional nn.init nn.modules.module.Module onnx overrides signal sparse special
    torch_version utils._pytree utils._cxx_pytree utils._python_dispatch utils._device
    accelerator.current_accelerator
    utils._foreach_utils utils.checkpoint utils.hooks _dynamo.graph_break
    """.split()  # noqa: SIM905
)
"""The names that depend only on their arguments, or act only through traced operators."""

_MODEL_CODE = re.compile(
    r"torch\.(nn\.(?!functional|attention|init)|ao\.|distributions|backends|optim"
    r"|amp\.grad_scaler|testing|utils\._contextlib)"
)
_LAYER_FILE = re.compile(
    re.escape(os.path.dirname(torch.__file__))
    + r".((nn|ao|distributions|optim)\W|functional\.py|amp.grad_scaler)"
)
_MODELLED = ("Module.__getattr__", "Module.__setattr__", "Module.__delattr__")
_OPERATORS = frozenset(f"torch.{name}" for name in dir(torch._C._VariableFunctions))

TRACING_QUERIES = frozenset(
    function.__code__ for function in (torch.compiler.is_compiling, torch.compiler.is_exporting)
)
COMPILES_CALLBACKS = frozenset(
    getattr(function, "__wrapped__", function).__code__
    for function in (cond, while_loop, scan, associative_scan, map_rows)
)
"""Dynamo interprets the callbacks of these functions, so Python never runs them."""
RUNS_BACKWARD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


def is_model_code(module_name: str, function: str) -> bool:
    """Whether a function of PyTorch's reads the user's objects, as those of its layers do."""
    return bool(_MODEL_CODE.match(module_name)) and function not in _MODELLED


def is_optimizer(module_name: str) -> bool:
    """If they know of a trace, optimizers compute their step sizes in float32, unlike in eager."""
    return module_name.startswith("torch.optim.")


def is_layer_file(file: str) -> bool:
    """Whether a file has PyTorch's own Python for models, as against that of its tracers."""
    return bool(_LAYER_FILE.match(file))


def chooses_kernels(module_name: str, function: str) -> bool:
    """Whether a function is a context manager that only selects among PyTorch's kernels."""
    return function in ("flags", "sdp_kernel") and module_name.startswith("torch.backends")


def script_text(value: Any) -> str | None:
    """The graphs of a TorchScript function, method or module. None for anything else."""
    if issubclass(type(value), torch.jit.ScriptFunction | torch.ScriptMethod):
        return str(value.inlined_graph)
    if issubclass(type(value), torch.jit.ScriptModule):
        methods = map(value._c._get_method, value._c._method_names())
        return "".join(str(method.inlined_graph) for method in methods)
    return None


def is_operator_name(name: str) -> bool:
    return name in _OPERATORS


def is_foreign_attribute(owner: object, name: str) -> bool:
    """Whether a fake tensor is asked for an attribute that only the user could have set."""
    is_fake = issubclass(type(owner), FakeTensor | FunctionalTensor)
    return is_fake and not hasattr(torch.Tensor, name)


def hiding_compilation() -> contextlib.AbstractContextManager[Any]:
    """Makes `is_compiling` and `is_exporting` return False. All versions."""
    return mock.patch.multiple(torch.compiler, _is_compiling_flag=False, _is_exporting_flag=False)


@contextlib.contextmanager
def with_the_models_own_objects() -> Iterator[None]:
    """Stops export from handing the model proxies, in which the observer would see no state.

    It would copy each container, and if any module is shared, wrap them all. All versions.
    """
    with (
        mock.patch.object(_trace, "_detect_attribute_assignment", contextlib.nullcontext),
        mock.patch.object(_ModuleStackTracer, "getattr", PythonKeyTracer.getattr),
    ):
        yield


def buffers_of(owner: torch.nn.Module) -> dict[str, Any]:
    return owner._buffers
