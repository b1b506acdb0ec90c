"""Small programs with control flow on data. Each takes a vector of five numbers."""

import contextlib
import dataclasses
import math

import torch

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@dataclasses.dataclass
class Running:
    total: torch.Tensor
    count: int = 0


@program
def chain_of_arms(x):
    if x[0] > 0.5:
        y, scale = x.sin(), 2
    elif x[1] > 0 and not x[2] > 0:
        y, scale = x.cos(), 3.5
    elif -0.5 < x[3].item() < 0.5 or x[4] > 1:
        y, scale = -x, 1
    else:
        y, scale = x, 0
    return y * scale


@program
def expressions(x):
    sign = 1 if x.sum() > 0 else -1
    first = (x[0] > 0 and x[1] > 0) or x[2] > 0
    return x * sign, first, max(x[0], x[1]), min(x[2].item(), 0.25), any(v > 1 for v in x)


@program
def short_circuit_guards_an_index(x):
    kept = x[x > 0.3]
    if len(kept) > 0 and kept[0] > 1:
        return kept.max() + kept[0]
    return x.sum()


@program
def arms_differ_in_size(x):
    y = x[x > 0] if x[0] > 0 else torch.cat([x, x])
    return y * 2, y.sum()


@program
def early_return_of_nothing(x):
    kept = x[x > 0.5]
    if kept.numel() == 0:
        return kept
    return kept - kept.max()


@program
def nested_jumps(x):
    if x[0] > 0:
        if x[1] > 0:
            return x * 2
        x = x + 1
    else:
        if x[2] > 0:
            x = x - 1
        else:
            return x * 3
    return x.exp()


@program
def writes_in_arms(x):
    y, z = x.clone(), torch.zeros(2, 5)
    row = z[1]
    if x[0] > 0:
        y[1:3] += 1
        row.add_(y)
    else:
        y.mul_(2)
        if x[1] > 0:
            z[0] = y
    return y + row, z


@program
def writes_its_input(x):
    if x[0] > 0:
        x.neg_()
    return x + 1


@program
def objects_change_in_arms(x):
    table, running = {"a": x, "b": [x, 1]}, Running(x)
    if x[0] > 0:
        table["a"] = x * 2
        table["b"][1] = 5
        running.total, running.count = running.total + 1, 3
    return table["a"] * table["b"][1] + running.total * running.count


@program
def objects_made_in_arms(x):
    running = Running(x * 2, 1) if x[0] > 0 else Running(x - 1, 2)
    running.count += 1
    return running.total * running.count


@program
def none_on_some_paths(x):
    mask = None
    if x[0] > 0:
        mask = x > 0.2
    y = x.tanh()
    return y if mask is None else y * mask


@program
def chooses_a_function(x):
    activation = torch.sin if x[0] > 0 else torch.relu
    return activation(x)


@program
def set_on_some_paths(x):
    is_large = bool(x[0] > 0)
    if is_large:
        extra = x * 3
    y = x + 1
    if is_large is True:
        y = y + extra
    return y


@program
def closure_assigns(x):
    total = x

    def add(amount):
        nonlocal total
        if amount > 0:
            total = total + amount

    add(x[0])
    add(x[1])
    return total


@program
def returns_through_with_and_finally(x):
    log = [x]
    with torch.no_grad(), contextlib.ExitStack():
        try:
            if x[0] > 0:
                return log, x * 2
            x = x + 1
        finally:
            log[0] = x - 5
    return log, x * 3


@program
def halves_until_small(x):
    steps = 0
    while x.abs().max() > 0.1:
        x, steps = x / 2, steps + 1
    return x, steps


@program
def loop_with_every_exit(x):
    total = torch.zeros(())
    for at in range(5):
        if x[at] < -1.2:
            return total - 100
        if x[at] < 0:
            continue
        if x[at] > 1.2:
            break
        total = total + x[at]
    else:
        total = total * 2
    return total


@program
def nested_loops(x):
    count = 0
    for row in range(int((x > 0).sum())):
        value = x[row].abs() + 0.1
        while value < 4:
            value, count = value * 2, count + row
    return torch.tensor(count)


@program
def while_true(x):
    while True:
        x = x.abs() * 1.5 + 0.1
        if x.min() > 3:
            break
    return x


@program
def insertion_sort_in_place(x):
    y = x.clone()
    for end in range(1, 5):
        at = end
        while at > 0 and y[at - 1] > y[at]:
            y[at - 1], y[at] = y[at].clone(), y[at - 1].clone()
            at -= 1
    return y


@program
def tensor_grows(x):
    rows = x[:1]
    while rows.abs().sum() < 6:
        rows = torch.cat([rows, rows[-1:].abs() + 0.5])
    return rows


@program
def tensor_shrinks(x):
    picked = []
    while len(x) > 0:
        picked.append(x.max())
        x = x[x < x.max() - 0.4]
    return torch.stack(picked)


@program
def list_grows_on_some_paths(x):
    kept = [x[0]]
    for value in x[x > -0.5]:
        if value > kept[-1]:
            kept.append(value)
    return torch.stack(kept), len(kept)


@program
def list_of_numbers(x):
    tokens, value = [1], x[0].abs()
    while value < 20:
        value = value * 2 + 1
        tokens.append(int(value))
    return torch.tensor(tokens), sum(tokens)


@program
def list_of_unequal_pieces(x):
    pieces = [torch.zeros(2, 1)]
    for level in x[x > -1.5]:
        pieces.append(torch.stack([x, -x])[:, x > level])
    return torch.cat(pieces, dim=1)


@program
def comprehension_over_data(x):
    squares = [value * at for at, value in enumerate(x[x > -2]) if value > -1]
    squares.append(x[0])
    return torch.stack(squares)


@program
def best_so_far(x):
    best, where = None, -1
    for at, (left, right) in enumerate(zip(x[x > -5], reversed(x), strict=False)):
        if best is None or left * right > best:
            best, where = left * right, at
    return where


@program
def numbers_from_data(x):
    size = float(x.abs().sum())
    steps = math.ceil(math.log(size + 1)) + int(math.sqrt(size))
    if steps in (2, 3):
        return x * math.exp(-size)
    return x * steps


@program
def not_a_number_compares_false(x):
    value = x[0].log().item()
    if value < 0:
        return x + 1
    if value >= 0:
        return x + 2
    return x + 3


@program
def lists_indexed_by_data(x):
    best, counts = x.argmax(), [0, 0, 0]
    for value in x:
        counts[int(value.clamp(-1, 1))] += 1
    rows = [x, x * 2, x[:2], -x, x + 1]
    rows[best - 1] = x.sin()
    scale = (0.5, 1.5, 2.5, 3.5, 4.5)[best.item()]
    return rows[best].sum() * scale, rows[1], torch.tensor(counts)


@program
def dict_indexed_by_data(x):
    best, gains, rows = int(x.argmax()), {4: 0.5, 1: 2.0}, {0: x, 2: -x, 3: x.sin()}
    return x * gains[best] if best in gains else rows[best]


@program
def masks_without_axes(x):
    y = x.clone()
    y[x[1] > 0] = 7
    return x[0][x[0] > 0], x[None, ..., x[2] > 0], y


@program
def functions_chosen_by_data(x):
    steps = [torch.sin, torch.cos, torch.relu]
    for value in x[x > 0]:
        x = steps[int(value * 7) % 3](x)
    last = steps[x.argmax() % 3]
    return last(x) + last(-x)


@program
def generators_that_test_data(x):
    count = sum(1 for v in x if v > 0)
    least = min(v * v for v in x if v > x.mean())
    pairs = [a * b for a in x[x > 0] for b in x[:2] if a > b]
    return x * count, least, sum(pairs, x[0] * 0)


@program
def numbers_of_a_dynamic_vector(x):
    places, total = (x > 0).nonzero()[:, 0].tolist(), 0.0
    for rank, place in enumerate(places):
        total += x[place].item() * rank
    return x[places] + total, len(places)


@program
def pieces_of_a_dynamic_axis(x):
    kept, total = x[x > -0.5], x[:1] * 0
    sums = [piece.softmax(0) for piece in kept.split(2)]
    for value in kept.unbind():
        total = total * 2 + value
    return torch.cat(sums), total


@program
def matches_a_number(x):
    match int(x.argmax()):
        case 0 | 1:
            return x + 1
        case 2 if x[0] > 0:
            x = x * 2
        case 3:
            x = -x
        case _:
            x = x.sin()
    return x


@program
def truth_that_is_a_tensor_or_a_bool(x):
    done, rounds = False, 0
    while not done:
        x, rounds = x / 2, rounds + 1
        done = x.abs().max() < 0.2 or rounds > 2
    return x


@program
def sizes_from_floats(x):
    count = int(x.abs().sum() * 0.5) + 1
    top = x.topk(math.ceil(x[0].abs().item()) % 3).values
    return torch.arange(count), top, x[: round(x[1].item() * 2)]


@program
def list_of_records(x):
    runs, peaks, start = [[-1, 0]], [], -1
    for at, value in enumerate(x[x > -1]):
        if value > 0:
            peaks.append((value * x, at))
            start = at if start < 0 else start
        elif start >= 0:
            runs.append([start, at])
            start = -1
    for row, at in peaks:
        x = x + row * at
    return torch.tensor(runs), x, runs[-1][1], len(peaks)


@program
def list_as_a_stack_and_a_queue(x):
    rising, queue = [-9.0], [x[0]]
    for value in x[x > -1]:
        while rising[-1] > value:
            rising.pop()
        rising.append(value.item())
        queue.insert(0, value)
    queue.reverse()
    return torch.tensor(rising), queue.pop(0), len(queue)


@program
def functions_of_two_numbers(x):
    a, b = x[0].item(), x[1].item()
    angle, best = math.atan2(a, b) + math.copysign(1, a), max(range(5), key=lambda at: x[at])
    return x * (angle + math.hypot(a, b) + math.pow(abs(a), b) + math.log(abs(b), 2)), best


@program
def written_in_place_and_replaced_in_a_loop(x):
    y, other = x + 1, x * 1
    for value in x[x > 0]:
        if value > 1.5:
            return y, other
        y[y > 1] = value
        other += value
        if value > 1:
            y = y.flip(0) - x
        elif value < 0.2:
            other = other * 2
            break
    return y, other
