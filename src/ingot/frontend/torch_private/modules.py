"""What `nn.Module` keeps outside its objects, and how a parent saves and loads a child."""

from collections.abc import Mapping
from typing import Any

from torch.nn.modules import module

GLOBAL_HOOKS: Mapping[str, dict[int, Any]] = {
    name: table
    for name, table in vars(module).items()
    if name.startswith(("_global_forward", "_global_backward")) and name.endswith("_hooks")
}
"""The hooks that run at a call of any module, by the names under which the call reads them."""

STATE_METHODS = ("state_dict", "_load_from_state_dict")
