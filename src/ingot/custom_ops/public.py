"""`ingot.Library`. It imports PyTorch only when it is used."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingot.custom_ops.definitions import DefinitionSite


class Library:
    """The custom operators and classes of one namespace, `torch.ops.NAMESPACE`, with their C.

    `sources` are C and CUDA files, relative to the Python that names them. `code` is C as text.
    """

    def __init__(
        self,
        namespace: str,
        *,
        sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        code: str = "",
    ) -> None:
        from ingot.custom_ops.namespace import Namespace

        paths = [sources] if isinstance(sources, str | os.PathLike) else sources
        self._namespace = Namespace(namespace, paths, code, _caller())

    def define(
        self,
        schema: str,
        *,
        c: str | None = None,
        expression: str | None = None,
        decomposition: Callable[..., Any] | None = None,
        shape: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
        dtypes: Any = None,
        cuda: str | None = None,
        grid: Callable[..., Any] | None = None,
    ) -> Any:
        """Defines an operator, or as `Class.name(...)` a method, and returns its overload.

        `c` names a C function, `expression` computes one element in C, and `decomposition` is
        written with other operators. `shape` takes the arguments and gives the results' shapes.
        `backward` takes the results' gradients and then the arguments, and gives a gradient for
        each tensor among them. `dtypes` is what the C accepts, for all tensors or by their names.
        `cuda` names a kernel in a `.cu` source, and `grid` gives its blocks and their threads.
        """
        from ingot.custom_ops.definitions import OperatorSpec

        spec = OperatorSpec(
            _caller(), c, expression, decomposition, dtypes, shape, backward, cuda, grid
        )
        return self._namespace.define(schema, spec)

    def implement(
        self,
        operator: Any,
        *,
        c: str | None = None,
        expression: str | None = None,
        decomposition: Callable[..., Any] | None = None,
        dtypes: Any = None,
    ) -> None:
        """Says how to compile an operator that exists already. Eager keeps its own kernel."""
        from ingot.custom_ops.definitions import OperatorSpec

        # The operator's own fake kernel gives the shapes, so `shape` is never called.
        spec = OperatorSpec(_caller(), c, expression, decomposition, dtypes, shape=lambda: None)
        self._namespace.implement(operator, spec)

    def define_class(
        self, constructor: str, *, c: str, dtypes: Any = None, constant: bool = False
    ) -> Any:
        """Defines a class by its constructor, as in `Ring(int capacity)`, and returns it.

        An object is a `struct C`, with the functions `C_create`, `C_destroy`, `C_get_state` and
        `C_set_state`. No method changes a `constant` object, so it is no part of a model's state.
        """
        return self._namespace.define_class(constructor, c, dtypes, constant, _caller())

    def __repr__(self) -> str:
        return f"ingot.Library({self._namespace.name!r})"


def _caller() -> "DefinitionSite":
    from ingot.custom_ops.definitions import DefinitionSite

    frame = sys._getframe(2)
    return DefinitionSite(frame.f_code.co_filename, frame.f_lineno)
