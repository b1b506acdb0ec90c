"""Small programs of the kinds that tensor compilers are known to get wrong.

Each entry returns `(function, inputs)`; call `torch.manual_seed(0)` first. Eager PyTorch gives the
right answer: values (NaN equals NaN), dtypes, gradients, and the inputs afterwards. Build the
inputs anew for each run, since cloning would undo their aliasing. Entries of MUST_RAISE raise in
eager, and compiled code must raise too. A case stands for its whole kind of fault.
"""

import torch
import torch.nn.functional as F

CASES = {}
MUST_RAISE = {}


def case(make):
    CASES[make.__name__] = make
    return make


def must_raise(make):
    MUST_RAISE[make.__name__] = make
    return make


@case
def ldexp_promotes_both_operands():
    """Type promotion: the result dtype is taken from one operand instead of both."""

    def f(counts, halves, powers):
        return torch.ldexp(counts, halves), torch.ldexp(halves, powers)

    steps = torch.arange(-4, 5)
    return f, (steps * 3, steps.to(torch.float16), steps.flip(0).to(torch.float32))


@case
def nan_survives_min_max_clamp():
    """NaN: max/min/clamp written as a bare comparison or fmaxf drops NaN on one side."""

    def f(p, q):
        return torch.maximum(p, q), torch.minimum(p, q), p.clamp(min=-0.25), q.clamp(max=0.25)

    p, q = torch.randn(19), torch.randn(19)
    p[[0, 9, 18]] = torch.nan
    q[[3, 9, 17]] = torch.nan
    return f, (p, q)


@case
def times_zero_keeps_nonfinite():
    """NaN/inf: simplifying a float product with zero to a constant hides NaN and inf."""

    def f(v, offset):
        return v * 0 + offset

    return f, (torch.tensor([2.0, torch.inf, -7.0, torch.nan, -torch.inf]), torch.randn(5))


@case
def integer_floor_division_signs():
    """Integer division: floor rounding lowered to a divide that truncates toward zero."""

    def f(top, bottom):
        return top // bottom, top % bottom, torch.div(top, bottom, rounding_mode="trunc")

    return f, (torch.arange(-11, 12).unsqueeze(1), torch.tensor([4, -4, 1, -1, 7]))


@case
def float_floor_division_near_whole_quotient():
    """Float division: floor(a / b) is one too high when the quotient rounds up to a
    whole number.
    """

    def f(position, bin_width):
        return position // bin_width

    return f, (torch.arange(1.0, 20.0).unsqueeze(1), torch.tensor([0.1, 0.05, 0.4, -0.1]))


@case
def remainder_follows_divisor_sign():
    """Remainder sign: the C library's remainder or fmod is used instead of the floored one."""

    def f(angle, period):
        return torch.remainder(angle, period) * 2

    return f, (torch.linspace(-4.3, 4.3, 11).unsqueeze(1), torch.tensor([2.5, -2.5, 0.75]))


@case
def cat_skips_rank_one_empty():
    """Empty tensors: cat takes its rank from a shape-(0,) operand that eager ignores."""

    def f(history, fresh):
        return torch.cat((history, fresh, fresh.neg()), dim=-3)

    return f, (torch.zeros(0), torch.randn(2, 3, 4))


@case
def flip_of_zero_dim():
    """0-dim tensors: an op with a dim argument indexes into an empty shape."""

    def f(s, v):
        return torch.flip(s * 3, (-1,)) + torch.flip(v.mean(), (0,))

    return f, (torch.tensor(-1.25), torch.randn(6))


@case
def channels_last_input():
    """Non-contiguous input: channels-last memory is read as though it were row-major."""

    def f(image, gain):
        return (image + 1) * gain

    return f, (torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2), torch.randn(3, 1, 1))


@case
def aliased_inputs_with_offset():
    """Aliased inputs: a view of one argument loses its offset once the other is mutated."""

    def f(whole, tail):
        whole.mul_(-2)
        return tail[1], tail + 1

    whole = torch.randn(5, 3)
    return f, (whole, whole[2:])


@case
def argmax_with_nan_and_ties():
    """Arg reduction: NaN must win, and among equals the first position must win."""

    def f(table):
        return table.argmax(1), table.argmin(1)

    table = (torch.arange(4 * 21) % 3).float().reshape(4, 21)
    table[1, 20] = torch.nan
    table[2, [6, 13]] = torch.nan
    table[3] = -torch.inf
    return f, (table,)


@case
def layer_norm_far_from_zero():
    """Variance: mean of squares minus squared mean cancels when the mean dwarfs the spread (eager
    is itself 4e-4 off; use atol 2e-3).
    """

    def f(readings):
        return F.layer_norm(readings, (16,)), readings.var(-1)

    return f, (torch.randint(-4, 5, (3, 16)).float() + 16384,)


@case
def attention_row_with_nothing_visible():
    """Masked attention: a query that may see no key must give zeros, not NaN."""

    def f(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    visible = torch.arange(5) < torch.tensor([[2], [0], [5]])
    return f, (torch.randn(1, 2, 3, 4), torch.randn(1, 2, 5, 4), torch.randn(1, 2, 5, 4), visible)


@case
def avg_pool_ceil_mode_with_padding():
    """Pooling: explicit padding counts toward the divisor but the ceil_mode overhang does not."""

    def f(image):
        return F.avg_pool2d(image, (3, 4), (2, 3), padding=1, ceil_mode=True)

    return f, (torch.rand(1, 2, 6, 9) + 1,)


@case
def reflect_pad_with_crop_gradient():
    """Padding gradient: reflection on one axis together with negative padding on another."""

    def f(image):
        return F.pad(image, (-2, 0, 3, 2), mode="reflect")

    return f, (torch.randn(1, 2, 4, 5, requires_grad=True),)


@case
def cumsum_widens_small_integers():
    """Cumsum dtype: integer and bool scans must accumulate in int64."""

    def f(octets, flags):
        return octets.cumsum(-1), flags.cumsum(0)

    return f, (torch.randint(128, 256, (2, 9), dtype=torch.uint8), torch.rand(300) > 0.05)


@case
def uint8_wraps_before_widening():
    """Narrow integers: C promotes to int, so a fused intermediate misses its 8-bit wrap."""

    def f(a, b):
        return (a + b).to(torch.int32), (b - a).float(), (a + b) < a

    return f, (
        torch.arange(150, 250, 5, dtype=torch.uint8),
        torch.arange(20, 140, 6, dtype=torch.uint8),
    )


@case
def bf16_remainder_by_python_scalar():
    """bf16 rounding: eager rounds the scalar divisor to bf16 first; skipping that
    jumps a period.
    """

    def f(v):
        return v % 0.3, v.fmod(0.3)

    unit = torch.tensor(0.3, dtype=torch.bfloat16)
    return f, (unit * torch.tensor([-4, -2, -1, 1, 2, 4, 8], dtype=torch.bfloat16),)


@case
def negative_values_in_index_tensor():
    """Negative indices: values loaded from an index tensor are not wrapped around."""

    def f(grid, r, c):
        return grid[r, c] + 1, grid[r] * 2

    return f, (torch.randn(4, 6), torch.tensor([-4, 3, -1, 0]), torch.tensor([5, -6, -2, -1]))


@case
def slice_end_far_past_the_axis():
    """Out-of-range bounds: a slice end beyond the axis, up to int64 max, must be clamped."""

    def f(canvas, patch):
        return (
            torch.slice_scatter(canvas, patch, 1, 2, 2**63 - 1),
            torch.slice_scatter(canvas, patch, 1, -50, 4),
        )

    return f, (torch.randn(3, 6), torch.randn(3, 4))


@case
def select_on_inner_and_negative_dims():
    """Negative dims: select drops the wrong axis, or none, when dim is not the first."""

    def f(block):
        return block.select(-1, 1) + 1, block.select(2, -1) * 2, block.select(-3, 2).neg()

    return f, (torch.randn(2, 3, 4, 5),)


@case
def hardtanh_gradient_at_rounded_bound():
    """Boundary gradient: the clamp limit is rounded to bf16 before the comparison."""

    def f(v):
        return F.hardtanh(v, -0.9, 0.9)

    return f, (
        torch.tensor([-1.0, -0.9, -0.5, 0.0, 0.9, 0.91], dtype=torch.bfloat16, requires_grad=True),
    )


@case
def max_gradient_with_ties():
    """Tie gradient: max(dim) feeds one winner while amax shares, so one cannot
    replace the other.
    """

    def f(a, b):
        return a.max(dim=1).values + b.amax(dim=1)

    tied = [[2.0, 5.0, 5.0, 1.0], [3.0, 3.0, 3.0, 3.0]]
    return f, (torch.tensor(tied, requires_grad=True), torch.tensor(tied, requires_grad=True))


@case
def gradient_through_expanded_output():
    """Broadcast gradient: the backward of an output with a zero stride writes to overlapping
    memory.
    """

    def f(column, scale):
        return (column * scale).mean(1, keepdim=True).expand(-1, 6)

    return f, (torch.randn(3, 5, requires_grad=True), torch.randn(5, requires_grad=True))


@case
def fused_outputs_of_different_shapes():
    """Fusion: a small intermediate is both returned and broadcast into a larger result."""

    def f(per_row, per_column):
        weight = torch.sigmoid(per_row)
        return weight + per_column, weight

    return f, (torch.randn(7, 1), torch.randn(5))


@case
def both_operands_broadcast():
    """Dynamic shapes: the output takes one operand's shape when both must be broadcast (vary the
    sizes).
    """

    def f(across, down):
        return across - down, down / (across.abs() + 1)

    return f, (torch.randn(1, 5), torch.randn(5, 1))


@must_raise
def index_past_the_end():
    """A bad index must not read stray memory."""
    return (lambda table, rows: table.index_select(0, rows) + 1), (
        torch.randn(4, 3),
        torch.tensor([1, 4]),
    )


@must_raise
def embedding_of_negative_token():
    """Indexing wraps negative values around, but embedding refuses them."""
    return F.embedding, (torch.tensor([2, -1]), torch.randn(5, 3))


@must_raise
def integer_remainder_by_zero():
    """Integer division by zero must not kill the process."""
    return torch.remainder, (torch.tensor([7, 8]), torch.tensor([2, 0]))
