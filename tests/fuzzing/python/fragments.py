"""The pieces of Python that programs are made of.

A fragment's code sees `self`, a matrix `x` whose sizes may vary and be 0, and vectors `v` and `w`
of 3 elements. It leaves its result in `$out`. In its text:

- `<<a|b>>` is one of `a` and `b`;
- `$row` is some expression for 3 elements that needs no gradient;
- `$name`, for a name in `state`, is wherever that variable lives: an attribute, a global, ...;
- any other `$name` is a name of the fragment's own.
"""

import dataclasses

ZEROS, ONES = "torch.zeros(3)", "torch.ones(3)"


@dataclasses.dataclass(frozen=True)
class Fragment:
    name: str
    body: str
    state: dict[str, str]  # variables, with their first values
    top: str = ""  # definitions for the top of the file
    init: str = ""  # lines for `__init__`
    changes: tuple[str, ...] = ()  # what may be done to it from outside, between calls
    tags: frozenset[str] = frozenset()


FRAGMENTS: dict[str, Fragment] = {}


def add(name, body, *, top="", init="", changes=(), tags="", **state):
    """Registers a fragment.

    Tags: `module` needs an `nn.Module`; `sizes` asks about sizes; `identity` asks whether `v` is
    `w`; `gradients` matters only with gradients, and `no_gradients` cannot have them; `pure` may
    be run twice; `no_dynamo` differs under `torch.compile` with any back end.
    """
    tags = frozenset(tags.split())
    FRAGMENTS[name] = Fragment(name, body, state, top, init, tuple(changes), tags)


# Tensors as state.
add("assigned", "$total = $total + $row\n$out = <<$total|v + $total>>", total=ZEROS)
add(
    "in_place",
    "<<$total += $row|$total.add_($row)|$total.copy_($row)|$total[1:] = ($row)[:2]>>\n"
    "$out = <<$total|$total.clone()|v + $total>>",
    total=ZEROS,
    changes=["$total.fill_(2)"],
)
add("delayed", "$out = <<$last|v - $last>>\n$last = $row", last=ZEROS)
add("swapped", "$a, $b = $b, $a + $row\n$out = v + $a", a=ZEROS, b=ONES)
add("through_data", "$total.data <<= $total +|+=>> $row\n$out = v + $total", total=ZEROS)
add("in_tuple", "$h, $c = $pair\n$pair = ($c + $row, $h)\n$out = v + $h", pair=f"({ZEROS}, {ONES})")
add(
    "in_named_tuple",
    "$pair = $pair._replace(h=$pair.c + $row, c=$pair.h)\n$out = v + $pair.c",
    top='$Pair = collections.namedtuple("$Pair", "h c")',
    pair=f"$Pair({ZEROS}, {ONES})",
)
add(
    "in_list",
    "for $i in range(2):\n    $layers[$i] = $layers[$i - 1] + $row\n$out = v + $layers[1]",
    layers=f"[{ZEROS}, {ONES}]",
    changes=["$layers.reverse()"],
)
add("queue", "$line.append($row)\n$out = v + $line.pop(0)", line=f"[{ZEROS}, {ONES}]")
add(
    "in_dict",
    '$named["h"], $named["c"] = $named["c"] + $row, $named["h"]\n$out = v + $named["c"]',
    named=f'{{"h": {ZEROS}, "c": {ONES}}}',
)
add(
    "deque",
    "$window.<<append|appendleft>>($row)\n"
    "$out = <<v + $window[0]|sum($window) / len($window)|torch.stack(list($window)).sum(0)>>",
    window=f"collections.deque(<<[]|[{ZEROS}]|[{ZEROS}, {ONES}]|[{ZEROS}] * 2>>, maxlen=2)",
    changes=["$window.clear()"],
)
add("trimmed_list", "$last = [*$last, $row][-2:]\n$out = v + $last[0]", last="[]")
add("growing_list", "$all.append($row)\n$out = <<sum($all)|v + $all[-1]|v * len($all)>>", all="[]")
add(
    "growing_tensor",
    "$past = torch.cat([$past, $row])<<|[-6:]>>\n$out = v + $past.sum()",
    past="torch.zeros(<<0|6>>)",
)
add("widened", "$total = $total + $row\n$out = $total * 2", total="<<0|0.0|torch.zeros(())>>")
add("promoted", "$total = $total + $row\n$out = $total * 2", total="torch.zeros(3).long()")
add("tensor_counter", "$n <<+= 1|= $n + 1>>\n$out = v * $n.clone()", n="torch.tensor(0)")
add(
    "recurrent",
    "$hidden = self.$cell(($row)[None], $hidden).detach()\n$out = $hidden + v",
    init="self.$cell = nn.RNNCell(3, 3)",
    hidden="<<None|torch.zeros(1, 3)>>",
)
add(
    "stateful_child",
    "$out = self.$child($row) + <<v|self.$child(w)>>",
    top="""
class $Delay(nn.Module):
    def __init__(self):
        super().__init__()
        <<self.last = torch.zeros(3)|self.register_buffer("last", torch.zeros(3))>>

    def forward(self, now):
        before, self.last = self.last, now.detach() * 2
        return before
""",
    init="self.$child = <<$Delay()|nn.Sequential($Delay(), $Delay())>>",
)

# State that is not there at first.
add("from_none", "$h = $row if $h is None else $h + $row\n$out = v + $h", h="None")
add(
    "made_on_first_call",
    "if $h is None:\n    $h = torch.zeros_like(v)\n$h <<+= |= $h + >>$row\n$out = v + $h",
    h="None",
)
add("first_input", "if $first is None:\n    $first = $row\n$out = v - $first", first="None")
add(
    "back_to_none",
    "if $held is None:\n    $held, $out = $row, v * 2\nelse:\n    $held, $out = None, v + $held",
    held="None",
)
add(
    "absent_attribute",
    '<<if not hasattr(self, "$h"):|if "$h" not in vars(self):>>\n    self.$h = torch.ones(3)\n'
    "self.$h = self.$h + $row\n$out = v + self.$h",
    changes=['vars(self).pop("$h", None)'],
)
add("getattr_default", 'self.$n = getattr(self, "$n", 0) + 1\n$out = v * self.$n')
add(
    "attribute_error",
    "try:\n    $out = v + self.$last\n    del self.$last\n"
    "except AttributeError:\n    $out, self.$last = v * 2, $row",
)
add("absent_key", '$memo["h"] = $memo.get("h", 1) + $row\n$out = v + $memo["h"]', memo="{}")
add(
    "default_dict",
    '$counts["calls"] += 1\n$out = v * $counts["calls"]',
    counts="<<collections.defaultdict(int)|collections.Counter()>>",
)
add(
    "batch_state",
    "if $h is None or $h.shape != x.shape:\n    $h = torch.zeros_like(x)\n$h = $h + x\n$out = $h",
    h="None",
    tags="sizes",
)

# Numbers and flags.
add("counter", "$n += <<1|2|-1>>\n$out = <<v * $n|v + $n|v / $n|v * float($n)>>", n="0")
add("running_mean", "$total, $n = $total + $row, $n + 1\n$out = $total / $n", total=ZEROS, n="0")
add("decay", "$rate <<*= 0.5|+= 0.1|= 0.9 * $rate + 1>>\n$out = v * $rate", rate="<<1.0|1>>")
add("counter_in_math", "$n += 1\n$out = v * <<math.sqrt($n)|0.5**$n|($n // 2)|(-$n % 3)>>", n="0")
add("counter_returned", "$n += 1\n$out = <<$n|$n > 2|$n / 2|torch.tensor($n)>>", n="0")
add("counter_as_index", "$out = v + w[<<$i|-$i>>]\n$i = ($i + 1) % 3", i="0")
add("counter_as_size", "$n = $n % 3 + 1\n$out = <<v[:$n].sum()|v[:$n] * 2>>", n="0")
add("counter_in_table", "$out = v * (1.0, 3.0, 2.0)[$n % 3]\n$n += 1", n="0")
add(
    "counter_in_range", "$n = $n % 3 + 1\n$out = v\nfor _ in range($n):\n    $out = $out + w", n="0"
)
add(
    "counter_in_branch",
    "$n += 1\nif <<$n > 1|$n > 4|$n == 5|$n % 2|$n % 4 == 0|$n < 100>>:\n"
    "    $out = v * 2\nelse:\n    $out = v + w",
    n="0",
    changes=["$n = 99"],
)
add("saturating", "$n = <<min($n + 1, 4)|$n + ($n < 3)|max($n - 1, -2)>>\n$out = v * $n", n="0")
add("rows_seen", "$n += x.<<shape[0]|numel()>>\n$out = v * $n", n="0", tags="sizes")
add(
    "ring",
    "$ring[$at] = $row\n$at = ($at + 1) % 3\n$out = v + $ring.sum(0)",
    ring="torch.zeros(3, 3)",
    at="0",
)
add(
    "periodic_refresh",
    "if $n % 3 == 0:\n    $held = $row\n$n += 1\n$out = v + $held",
    held=f"<<None|{ZEROS}>>",
    n="0",
)
add("number_from_tensor", "$out = v + $last\n$last = <<float(w[0])|w.sum().item()>>", last="0.0")
add("toggle", "$on = not $on\n$out = v * 2 if $on else v + w", on="<<True|False>>")
add(
    "ready_flag",
    "if not $ready:\n    <<$bias = $row|$bias.copy_($row)|$bias = $bias + 2>>\n"
    "    $ready = True\n$out = v + $bias",
    ready="False",
    bias=ZEROS,
)
add(
    "phases",
    '$out = v * 2 if $phase == "run" else v + w\n'
    '$phase = {"cold": "warm", "warm": "run", "run": "<<run|cold>>"}[$phase]',
    phase='"cold"',
)
add("restored_flag", "$gain, $old = 3, $gain\n$out = v * $gain + $old\n$gain = $old", gain="1")
add(
    "iterator",
    "$out = v * next($steps)",
    steps="<<itertools.count(1)|itertools.cycle([1, 2])|iter(range(99))|(i for i in range(99))>>",
)
add(
    "mutable_default",
    "$out = v * $tick()",
    top="def $tick(seen=[0]):\n    seen[0] += 1\n    return seen[0]",
)

# Caches.
add(
    "cache_in_attribute",
    "if $key != x.shape:\n    $table, $key = torch.arange(x.shape[1]) + x.shape[0], x.shape\n"
    "$out = x + $table",
    table="None",
    key="None",
    tags="sizes",
)
add(
    "cache_in_dict",
    "$key = <<x.shape[0]|tuple(x.shape)|(x.size(0), x.dtype)>>\nif $key not in $cache:\n"
    "    $cache[$key] = torch.arange(x.shape[0])[:, None]\n$out = x + $cache[$key]",
    cache="{}",
    changes=["$cache.clear()"],
    tags="sizes",
)
add(
    "growing_cache",
    "if x.shape[0] > $table.shape[0]:\n    $table = torch.arange(x.shape[0])<<| * x.shape[0]>>\n"
    "$out = x + $table[: x.shape[0], None]",
    table="torch.arange(2)",
    tags="sizes",
)
add(
    "constant_cache",
    "if $table is None:\n    $table = torch.arange(3)\n$out = v + $table",
    table="None",
)
add(
    "lru_cache",
    "$out = x + $ramp(<<x.shape[1]|1>>)",
    top="@functools.lru_cache\ndef $ramp(size):\n    return torch.arange(size) + 1",
    tags="sizes",
)

# What is only written.
add(
    "write_only", '$last = <<$row|x|x.shape|x.shape[0]|"called"|(x, 1)>>\n$out = v * 2', last="None"
)
add("new_attribute", "self.$last = <<$row|x|True>>\n$out = v * 2")
add("unread_counter", "$n += <<1|0.5>>\n$out = v * 2", n="0")
add("log", '$log.append(<<$row|x.shape[0]|"called"|len($log)>>)\n$out = v * 2', log="[]")
add("printing", '<<print("called")|print(x.shape[0])|sys.stdout.write("called")>>\n$out = v * 2')
add("printed_counter", '$n += 1\nif $n % 4 == 0:\n    print("call", $n)\n$out = v * 2', n="0")
add(
    "forward_hook",
    "$out = self.$layer(v)",
    init="self.$layer, self.$seen = nn.Tanh(), {}\n"
    "self.$layer.register_forward_hook(lambda _, args, out: self.$seen.update(out=out.detach()))",
)

# Aliases.
add("two_names", "$a.add_($row)\n$out = v + $b", a=ZEROS, b="$a", changes=["$b = $b.clone()"])
add("alias_parted", "$a = $a + $row\n$b.add_(1)\n$out = $a + $b", a=ZEROS, b="$a")
add("alias_joined", "$a.add_($row)\n$out = v + $b\n$b = $a", a=ZEROS, b=ONES)
add("view_of_state", "<<$a.add_($row)|$b.add_(1)>>\n$out = v + $a + $b.sum()", a=ZEROS, b="$a[1:]")
add("view_kept", "$a.add_($row)\n$out = v + $b.sum()\n$b = $a[:2]", a=ZEROS, b="torch.ones(2)")
add("old_value", "$old = $a\n$a <<+= |= $a + >>$row\n$out = $old + v", a=ZEROS)
add("shared_list", "$a[0] = $a[0] + $row\n$out = v + $b[0]", a=f"[{ZEROS}]", b="$a")
add("input_written", "w.add_($a)\n$a = $a + 1\n$out = v + w", a=ONES, tags="no_gradients")
add("input_kept", "$out = v + $a\n$a = w\nw.mul_(2)", a=ZEROS, tags="no_gradients")
add(
    "array_under_tensor", "$a[0] += 1\n$out = v + $b", a='np.ones(3, "f")', b="torch.from_numpy($a)"
)
add("same_arguments", "$out = v * 2 if <<v is w|id(v) == id(w)>> else v - w", tags="identity pure")
add("same_as_last", "$out = v * 2 if $a is $b else v + w\n$b = $a", a=ZEROS, b=ZEROS)

# Questions about sizes.
for name, test in {
    "one_row": "x.shape[0] <<==|!=|>|<=>> 1",
    "no_rows": "<<x.shape[0] == 0|x.size(0) > 0|not x.shape[0]|len(x)>>",
    "columns": "x.shape[1] <<== 1|> 1|== 0|> 2>>",
    "elements": "x.numel()<< == 0| == 1| > 3|>>",
    "two_sizes": "<<x.shape[0] == x.shape[1]|x.shape[0] < x.shape[1]|1 in x.shape|all(x.shape)>>",
    "larger_size": "x.shape[0]<< > 3| % 2| in (1, 2)>>",
    "type_of_size": "<<isinstance(x.shape[0], int)|type(x.shape[0]) is int>>",
    "layout": "<<x.t()|x[:, :1]>>.is_contiguous()",
    "rank": "x.<<squeeze()|squeeze(0)>>.dim() == 2",
}.items():
    add(name, f"if {test}:\n    $out = x * 2\nelse:\n    $out = x + v.sum()", tags="sizes pure")
for name, expression in {
    "min_and_max": "x * <<max(x.shape[0], 1)|min(x.shape[0], 2)|max(x.shape)|min(x.shape)>>",
    "size_in_math": "x * <<x.shape[0]|len(x)|x.shape[0] ** 0.5|math.sqrt(x.shape[0])>>",
    "squeezed": "x.<<squeeze()|squeeze(0)|squeeze(1)|squeeze().sum(-1)|sum(1).squeeze()>> * 2",
    "sliced": "x[<<1:|:1|:-1|-1:|:2|-2:|::2|:, 1:>>]<< * 2|.sum(0)>>",
    "size_of_slice": "v * x[<<1:|:2|:-1|2:>>].shape[0]",
    "differences": "x[1:] - x[:-1]",
    "size_returned": "<<x.shape[0]|x.shape[0] == 1|x.numel()>>",
    "rows_in_loop": "sum((row.sum() for row in x), v)",
    "last_row": "x[-1] * 2 if x.shape[0] else x.sum(0)",
}.items():
    add(name, f"$out = {expression}", tags="sizes pure")
add(
    "copy_or_view",
    "$own = x * 2\n$own.t().<<contiguous()|reshape(-1)>>.add_(1)\n$out = $own",
    tags="sizes pure",
)

# What is only read, unless somebody changes it from outside.
add("number", "$out = v * $gain", gain="<<2|0.5|True>>", changes=["$gain = <<3|2.0|-0.0|1>>"])
add(
    "tensor",
    "$out = v + $bias",
    bias=ONES,
    changes=["$bias.add_(1)", "$bias = <<torch.full((3,), 2.0)|torch.ones(1)|$bias.double()>>"],
)
add(
    "optional",
    "$out = v * 2 if $bias is None else v + $bias",
    bias="None",
    changes=[f"$bias = {ONES}"],
)
add(
    "computed_name",
    '$out = sum(v * <<getattr(self, f"$gain{i}")|vars(self)["$gain" + str(i)]>> for i in range(2))',
    init='for i in range(2):\n    setattr(self, f"$gain{i}", i + 1.0)',
    changes=['setattr(self, "$gain" + "1", 7.0)'],
)
add(
    "computed_write",
    '$name = "$slot" + str($n % 2)\n$out = v + getattr(self, $name, 0)\n'
    "setattr(self, $name, $row)\n$n += 1",
    n="0",
)
add(
    "array",
    "$out = v * <<float($table[0])|$table.sum().item()|torch.tensor($table)|$table.tolist()[1]>>",
    table='np.ones(3, "f")',
    changes=["$table.fill(5)", "$table = $table * 2"],
)
add("array_written", "$table[0] += 1\n$out = v * float($table[0])", table="np.zeros(2)")
add("numpy_counter", "$n += 1\n$out = v * float($n)", n="np.<<int64|float32>>(0)", tags="no_dynamo")
add(
    "list_of_numbers",
    "$out = v * <<sum($gains)|len($gains)|$gains[-1]|max($gains)>>",
    gains="<<[1, 2]|[1] * 5000|bytearray([1, 2])|collections.deque([1, 2])>>",
    changes=["$gains.append(3)", "$gains[-1] = 5"],
)
add(
    "set",
    '$out = v * <<len($names)|(2 if "b" in $names else 3)>>',
    names='{"a"}',
    changes=['$names.add("b")', "$names.clear()"],
)
add("set_written", "$seen.add(x.shape[0])\n$out = v * len($seen)", seen="set()", tags="sizes")
add(
    "dict_order",
    "$out = v\nfor $each in $gains.values():\n    $out = $out * 2 + $each",
    gains="<<dict|collections.OrderedDict>>(a=1, b=2)",
    changes=['$gains["a"] = $gains.pop("a")', '$gains["c"] = 4'],
)
add(
    "dict_rotated",
    "$key = next(iter($gains))\n$gains[$key] = $gains.pop($key)\n$out = v * $gains[$key]",
    gains="dict(a=1, b=2)",
)
add(
    "environment",
    '$out = v * int(<<os.environ.get|os.getenv>>("FUZZED_$GAIN", "2"))',
    changes=['os.environ["FUZZED_$GAIN"] = "<<3|5>>"'],
)
add(
    "function_defaults",
    "$out = $scale(v)",
    top="def $scale(t, gain=2, *, bias=1):\n    return t * gain + bias",
    changes=[
        "$scale.__defaults__ = (3,)",
        '$scale.__kwdefaults__["bias"] = 4',
        "$scale.__code__ = (lambda t, gain, *, bias: t - gain).__code__",
    ],
)
add(
    "callable",
    "$out = <<$steps[0](v)|$steps[-1](v)>>",
    steps="[<<torch.neg|lambda t: t * 2|functools.partial(torch.add, other=1)>>]",
    changes=["$steps[0] = torch.relu", "$steps.append(torch.abs)"],
)
add(
    "class",
    "$out = $rule.apply(v)",
    top="""
class $Double:
    gain = 2

    def apply(self, t):
        return t * self.gain


class $Shift($Double):
    def apply(self, t):
        return t + self.gain
""",
    rule="$Double()",
    changes=[
        "$rule.__class__ = $Shift",
        "<<$Double|$rule>>.gain = 5",
        "<<$Double.apply = $Shift.apply|$rule.apply = torch.neg>>",
    ],
)
add(
    "dynamic_attribute",
    "$out = v * $config.gain",
    top="class $Config(dict):\n    def __getattr__(self, name):\n        if name not in self:\n"
    "            raise AttributeError(name)\n        return self[name]",
    config="$Config(gain=2)",
    changes=['$config["gain"] = 3'],
)
add(
    "attribute_of_tensor",
    "$out = v * self.$bias.gain + self.$bias",
    init=f"self.$bias = {ONES}\nself.$bias.gain = 2",
    changes=["self.$bias.gain = 3"],
)
add(
    "context_variable",
    "$out = v * $GAIN.get()",
    top='$GAIN = contextvars.ContextVar("gain", default=2)',
    changes=["$GAIN.set(3)"],
)
add(
    "training",
    "$out = v * 2 if self.training else v + w",
    changes=["self.train(not self.training)"],
    tags="module",
)
add(
    "layers",
    "$out = self.$layers(v)",
    init="self.$layers = nn.Sequential(nn.Linear(3, 3))",
    changes=[
        "self.$layers[0].weight.data.mul_(2)",
        "self.$layers[0].bias = <<None|nn.Parameter(torch.ones(3))>>",
        "self.$layers.append(nn.ReLU())",
        "self.$layers[0].register_forward_hook(lambda _, args, out: out * 2)",
        "self.$layers[0].weight.requires_grad_(False)",
    ],
)
add(
    "batch_norm",
    "$out = self.$norm(torch.stack([v, w + 8, v * 2]))",
    init="self.$norm = nn.BatchNorm1d(3, eps=1.0, momentum=<<0.5|None>>)",
    changes=["self.$norm.train(not self.$norm.training)"],
)

# Random numbers from outside PyTorch.
add("random", "$out = v * random.<<random()|randint(1, 9)|choice([1, 2, 3])|gauss(0, 1)>>")
add("random_branch", "$out = v * 2 if random.random() < <<0.2|0.5>> else v + w")
add("own_random", "$out = v * $rng.random()", rng="random.Random(1)")
add(
    "numpy_random",
    "$out = v + <<np.random.rand()|torch.from_numpy(np.random.randn(3)).float()>>",
    tags="no_dynamo",
)
add("own_numpy_random", "$out = v * $rng.random()", rng="np.random.<<default_rng|RandomState>>(1)")

# Autograd.
add("detached", "$out = v * v.detach()", tags="gradients pure")
add("no_grad", "with torch.no_grad():\n    $gain = v * 2\n$out = v * $gain", tags="gradients pure")
add(
    "asks_for_gradient",
    "$out = v * 2 if <<v.requires_grad|torch.is_grad_enabled()|v.is_leaf>> else v + w",
    tags="gradients pure",
)
add(
    "tensor_hook",
    "$own = v * 2\nif $own.requires_grad:\n    $own.register_hook(torch.neg)\n$out = $own * w",
    tags="gradients pure",
)
add(
    "autograd_function",
    "$out = $Reverse.apply(v)",
    top="""
class $Reverse(torch.autograd.Function):
    gain = -1

    @staticmethod
    def forward(ctx, t):
        return t * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * $Reverse.gain
""",
    changes=["$Reverse.gain = -3"],
    tags="gradients pure",
)
add(
    "inner_checkpoint",
    "$out = checkpoint(lambda t: t * t * w, v, use_reentrant=<<True|False>>)",
    tags="gradients pure",
)
add(
    "inner_gradient",
    "$out = torch.autograd.grad((v * v * w).sum(), v)[0] if v.requires_grad else v",
    tags="gradients",
)
