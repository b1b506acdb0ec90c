"""The integer algebra of shapes, indices and offsets.

A size is an `int`, or a sum of products of atoms: symbols, quotients, minima, maxima and sizes
scaled by a float. Sums are kept in a normal form, so `==` is cheap and often decides equality.
There is no remainder atom: `x % c` is `x - c * (x // c)`, so an index that is taken apart and put
together again, as by two reshapes, cancels by ordinary addition.
"""

from ingot.ir.sizes.capacities import bound_without, from_data, measured, upper_bound
from ingot.ir.sizes.expressions import (
    LARGEST_SIZE,
    Atom,
    Expr,
    Extreme,
    Quotient,
    Scaled,
    Shape,
    Size,
    Sum,
    Symbol,
    atoms,
    bounds,
    complexity,
    counter,
    format_sum,
    linear_in,
    product,
    symbols,
    terms,
    total,
    variable,
)
from ingot.ir.sizes.operations import (
    ceil_divide,
    clamp,
    evaluate,
    maximum,
    minimum,
    scaled,
    steps,
    substitute,
    typical,
    value_at,
)
from ingot.ir.sizes.proofs import at_most
