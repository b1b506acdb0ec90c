"""The kinds of line that a program is made of, and the strategy that strings them together."""

import torch
from hypothesis import strategies as st

from .drawing import Drawing

VIEWS = """
    {x}.(:transpose|movedim|flatten:)({a}, {b})
    {x}.(:unsqueeze|flip:)({a})
    {x}.(:reshape(-1)|contiguous():)
    {x}.select({a}, (:0|-1|1:))
    {x}[(:0|1|2|-3:)::(:1|2|3:)]
    {x}[..., (:0|1|2|-3:):(:-1|4|99:):(:1|1|2|3:)]
    {x}.diagonal((:0|1|-2:), {a}, {b})
    {x}.unfold({a}, (:1|2|3:), (:1|2|3:))
    {x}.chunk((:2|3:), {a})[-1]
    {x}.unflatten({a}, ((:2|3|4:), -1))
    {x}[None].expand({size}, *{x}.shape)
    {x}.tile((:1|2:), (:2|1:))
    {x}.(:roll|repeat_interleave:)((:1|2|3:), {a})
    {x}.(:tril|triu:)((:0|1|-2:))
"""
ARITHMETIC = """
    {x} (:+|*:) {y}
    {y} - {x}
    -{x}
    {x} * {x} + {y}
"""
SMOOTH = """
    {x}.(:tanh|sigmoid|sin|erf:)()
    F.(:gelu|silu|softplus:)({x})
    ({x}.float() * {x} + 1).(:log|sqrt|rsqrt|reciprocal:)()
    {x}.(:softmax|log_softmax:)({a})
    F.(:layer_norm|rms_norm:)({x}, {x}.shape[-1:], eps=0.1)
    {x} / 3
"""
JUMPS = """
    {x}.(:relu()|abs()|floor()|clamp(-1, 1):)
    {x} (:>|==:) {y}
    {x} % 3
    {x}.div(2, rounding_mode="(:floor|trunc:)")
    torch.where({x} > 0, {x}, {y})
    torch.maximum({x}, {y})
    {x}.to(torch.(:float32|float64|int64|int32|bool|bfloat16|float16:))
    {x}.(:amax|argmax|any:)({a})
    {x}.min({a})[0]
    {x}.sort(dim={a}, stable=True)[(:0|1:)]
    {x}.masked_fill({x} < {y}, 2)
    F.max_pool2d({x}, (:2|3:), (:1|2:), 1)
"""
SUMS = """
    {x}.sum((:{a}|({a}, {b}):), (:False|True:))
    {x}.(:sum()|cumsum({a}):)
"""
AVERAGES = """
    {x}.(:mean|logsumexp:)({a}, (:False|True:))
    {x}.var({a}, False)
    F.avg_pool(:1|2:)d({x}, 3, 2, 1)
"""
JOINS = """
    torch.cat([{x}, {alike}, {x}], {a})
    torch.stack([{x}, {alike}], {a})
    F.pad({x}, ((:0|1|2|-1:), (:0|1|2|-1:)), "(:constant|constant|reflect|replicate:)")
    F.pad({x}, (1, (:0|2|-1:), (:0|1|2:), 1), "(:constant|constant|reflect|replicate:)")
"""
LOOKUPS = """
    {x}.gather({a}, {indices} % {x}.size({a}))
    {x}.scatter_add({a}, {indices} % {x}.size({a}), {x})
    {x}.index_select({a}, {list} % {x}.size({a}))
"""
CUSTOM = """
    own.backwards({x}, (:1.0|-2.0:))
    own.blend({x}, {alike}, (:0.5|2.0:))
    own.lift({x})
"""
DATA_SIZES = """
    {x}[{x} > (:0|0|1|99:)]
    {x}[{x}.reshape(len({x}), -1)[:, 0] > (:0|0|-1|99:)]
    {x}[..., {x}.reshape(-1, {x}.size(-1))[0] > (:0|0|-1|99:)]
    {x}.masked_select({x} > {y})
    ({x} > (:0|1|99:)).nonzero()
    {x}.(:unique|unique_consecutive:)()
    {x}[(::|1::)int({x}.sum()) % 7]
    {x}.repeat_interleave(({x}.flatten()[0].long() % 3).item(), {a})
    {x}.flatten().repeat_interleave({x}.flatten().long() % 3)
    ({x}.flatten().long() % 9).bincount()
"""
TESTS = (
    "{x}.sum() > (:0|0|-1:)",
    "({x} > (:1|99:)).any()",
    "int({x}.sum()) % 2",
    "len({x}[{x} > 0]) > (:0|2|9:)",
)
LOOPS = (
    "for _ in range(int({x}.sum()) % 4):",
    "for _ in {x}[{x} > 1][:3]:",
    "left = {x}.abs().sum() % 7\nwhile left > 1:\n    left = left - 2",
)


def _one_of(templates, **traits):
    options = [line.strip() for line in templates.strip().splitlines()]
    return lambda d, x: d.add(d.fill(d.choose(options), x), **traits)


def _product(d, x):
    if not d.scope[x].ndim:
        return
    (*batch, depth), dtype, columns = d.scope[x].shape, d.dtype(x), d.size()
    match d.choose(("matrix", "linear", "batch", "self", "attention")):
        case "linear":
            d.add(f"F.linear({x}, {d.new([columns, depth], dtype)}, {d.new([columns], dtype)})")
        case "self":
            d.add(f"{x} @ {x}.mT")
        case "attention":
            keys, causal = d.new([*batch[:-1], columns or 1, depth], dtype), d.choose((False, True))
            call = f"F.scaled_dot_product_attention({x}, {keys}, {keys}, is_causal={causal})"
            d.add(call, rounds=True)
        case way:
            d.add(
                f"{x} @ {d.new([*(batch[:-1] if way == 'batch' else ()), depth, columns], dtype)}"
            )


def _convolution(d, x):
    if d.scope[x].ndim not in (3, 4) or not d.scope[x].is_floating_point():
        x = d.new([d.choose((1, 2)), *(d.size() or 3 for _ in range(d.choose((2, 3))))], "float32")
    (_, channels, *image), dtype = d.scope[x].shape, d.dtype(x)
    groups = d.choose([g for g in (1, 1, 2, 4, channels) if g and channels % g == 0])
    taps, each = [d.choose((3, 1, 2)) for _ in image], d.choose((1, 3, 17, channels // groups))
    window = d.fill("stride=(:1|2:), padding=(:1|0|2:), dilation=(:1|1|2:)", x)
    if d.choose((False, False, True)):
        name, weights = "conv_transpose", d.new([channels, each, *taps], dtype)
    else:
        filters = d.new([groups * each, channels // groups, *taps], dtype)
        name, weights = "conv", f"{filters}, {d.new([groups * each], dtype)}"
    d.add(f"F.{name}{len(image)}d({x}, {weights}, {window}, groups={groups})")


def _may_overlap(tensor):
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach = stride * size if size > 1 else reach
    return False


def _mutation(d, x):
    """Where elements share memory, what a write does is not defined."""
    memory = d.scope[x].untyped_storage().data_ptr()
    sharers = (d.scope[y] for y in d.names if d.scope[y].untyped_storage().data_ptr() == memory)
    if not any(map(_may_overlap, sharers)):
        target = d.fill("{x}(:|[1:]|[..., ::2]|[-1]:)", x)
        change = d.choose(("add_(1)", "mul_(-1)", "fill_(2)", f"copy_({target}.flip(-1))"))
        is_custom = not d.choose(range(5)) and d.dtype(x) in ("float32", "float64")
        d.write(f"own.stagger({target}, 3)" if is_custom else f"{target}.{change}", x)


def _exact(d):
    """A value on which control may depend."""
    return d.choose([x for x in d.names if x in d.exact and d.dtype(x) != "float16"] or [d.new()])


def _indented(*lines):
    return "".join(f"\n{line}" for line in lines).replace("\n", "\n    ")


def _branch(d, x):
    test, name = d.fill(d.choose(TESTS), _exact(d)), d.fresh_name()
    steps = (*_PURE_STEPS, _data_size)
    arms = [d.block([d.choose(steps) for _ in range(d.choose((1, 2)))], x) for _ in "ab"]
    first, second = (d.scope[last] for _, last in arms)
    alike = ".flatten()" * (first.ndim != second.ndim)
    alike += f".to({torch.promote_types(first.dtype, second.dtype)})" * (
        first.dtype != second.dtype
    )
    then, otherwise = (_indented(*lines, f"{name} = {last}{alike} * True") for lines, last in arms)
    d.define(name, f"if {test}:{then}\nelse:{otherwise}", {last for _, last in arms})


def _loop(d, x):
    """A round feeds the next if it keeps the rank and dtype. Otherwise its results are joined."""
    head, name = d.fill(d.choose(LOOPS), _exact(d)), d.fresh_name()
    d.scope[name] = d.scope[x]  # It does not count as exact, since later rounds may not be.
    d.names.append(name)
    lines, last = d.block([d.choose(_PURE_STEPS) for _ in range(d.choose((1, 2)))], name)
    d.names.remove(name)
    old, new = d.scope[name], d.scope[last]
    if (old.ndim, old.dtype) == (new.ndim, new.dtype):
        text = f"{name} = {x} * True\n{head}{_indented(*lines, f'{name} = {last} * True')}"
    else:
        body = _indented(*lines, f"found.append({last}.flatten())")
        text = f"{name}, found = {x}, [torch.zeros(0, dtype={new.dtype})]\n{head}{body}"
        text += f"\n{name} = torch.cat(found)"
    d.define(name, text, {x}, rounds=True)


_data_size = _one_of(DATA_SIZES, jumps=True)
_STEPS = (
    _one_of(ARITHMETIC),
    _one_of(VIEWS),
    _one_of(SMOOTH, rounds=True),
    _one_of(SUMS),
    _one_of(VIEWS),
    _one_of(JUMPS, jumps=True),
    _product,
    _one_of(JOINS),
    _one_of(ARITHMETIC),
    _one_of(AVERAGES, rounds=True),
    _mutation,
    _one_of(LOOKUPS),
    _convolution,
    _one_of(CUSTOM),
)
_PURE_STEPS = tuple(x for x in _STEPS if x is not _mutation)
_DEPENDS_ON_DATA = (_data_size, _branch, _loop)


@st.composite
def programs(draw, with_control=False):
    d, count = Drawing(draw), draw(st.integers(4, 11))
    places = {d.choose(range(count)) for _ in range(2 * with_control)}
    has_control = False
    for place in range(count):
        before = len(d.lines)
        d.choose(_DEPENDS_ON_DATA if place in places else _STEPS)(d, d.pick())
        has_control |= place in places and len(d.lines) > before
    return d.finished(has_control)
