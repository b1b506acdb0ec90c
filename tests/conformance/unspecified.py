"""Where PyTorch leaves part of a result open, what the result must satisfy instead.

Each function takes a call's arguments and results, and gives values that all right answers share.
"""

import torch


def _metadata(args, kwargs, results):
    """New memory holds anything."""
    return [torch.zeros_like(result) for result in results]


def _argument(args, kwargs, position, name, default):
    return args[position] if position < len(args) else kwargs.get(name, default)


def _picked(source, dim, indices):
    source = torch.atleast_1d(source)
    shape = list(source.shape)
    shape[dim] = 1 if indices.ndim < source.ndim else indices.shape[dim]
    return source.gather(dim, indices.reshape(shape))


def _any_tie(dim_position):
    """Of equal elements, any one's index will do, so compare the elements that they name."""

    def determined(args, kwargs, results):
        if len(results) == 1:
            return results
        values, indices = results
        dim = _argument(args, kwargs, dim_position, "dim", -1)
        return [values, torch.zeros_like(indices), _picked(args[0], dim, indices)]

    return determined


def _top(args, kwargs, results):
    """Ties may be broken in any way, but no index may repeat. Unsorted means in any order."""
    values, indices = map(torch.atleast_1d, results)
    dim = _argument(args, kwargs, 2, "dim", -1)
    if not _argument(args, kwargs, 4, "sorted", True):
        values, order = values.sort(dim)
        indices = indices.gather(dim, order)
    repeats = indices.sort(dim).values.diff(dim=dim) == 0
    return [*_metadata(args, kwargs, results), values, _picked(args[0], dim, indices), repeats]


def _sorted(args, kwargs, results):
    """Unless the sort is stable, equal elements may come in any order."""
    if kwargs.get("stable"):
        return results
    indices, dim = torch.atleast_1d(results[-1]), _argument(args, kwargs, 1, "dim", -1)
    picked, every = _picked(args[0], dim, indices), indices.sort(dim).values
    return [*results[:-1], torch.zeros_like(results[-1]), picked, every]


def _products(left, values, right):
    """Vectors are right if they are orthonormal, and with the values give the matrix."""
    count, dtype = values.shape[-1], left.dtype
    left, right = (x.to(torch.promote_types(dtype, torch.float64)) for x in (left, right))
    matrix = left[..., :count] * values[..., None, :] @ right[..., :count].mH
    return [values, *(x.to(dtype) for x in (matrix, left.mH @ left, right.mH @ right))]


_TRIPLETS = {
    "svd": lambda left, values, right: (left, values, right),
    "linalg.svd": lambda left, values, right: (left, values, right.mH),
    "linalg.eigh": lambda values, vectors: (vectors, values, vectors),
}
"""For the operators whose vectors may have either sign: U, the values and V, from the results."""


def _any_basis(triplet):
    return lambda args, kwargs, results: _products(*triplet(*results))


def without_signs(info, function):
    """The function, with results whose gradients do not depend on the signs of its vectors."""
    if info.name not in _TRIPLETS:
        return function

    def unsigned(*args, **kwargs):
        left, values, right = _TRIPLETS[info.name](*function(*args, **kwargs))
        left, right = (x[..., : values.shape[-1]] for x in (left, right))
        return values, left[..., :, None, :] * right[..., None, :, :].conj()

    return unsigned


_BY_NAME = {
    **{name: _any_basis(triplet) for name, triplet in _TRIPLETS.items()},
    "sort": _sorted,
    "argsort": _sorted,
    "kthvalue": _any_tie(2),
    "median": _any_tie(1),
    "nanmedian": _any_tie(1),
    "mode": _any_tie(1),
    "topk": _top,
}


def has_unspecified_elements(info):
    """The OpInfos of PyTorch 2.11 do not say."""
    return getattr(info, "has_nondeterministic_output", "empty" in info.name)


def determined(info, sample, results):
    """The results, or where those are not fully specified, what is specified of them."""
    reduce = _metadata if has_unspecified_elements(info) else _BY_NAME.get(info.name)
    return reduce(*sample.arguments(sample.tensors), results) if reduce else results
