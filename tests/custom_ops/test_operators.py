"""Operators of an ingot.Library, in every way that a model can run."""

import itertools
import subprocess

import pytest
import torch

import ingot
from tests.custom_ops import kit
from tests.helpers.jit import DOORS, assert_agrees
from tests.helpers.support import (
    assert_matches_eager,
    assert_same,
    checked_plan,
    exports_objects,
    kernel_count,
)

NUMBERS = itertools.count()
DOUBLE = "(Tensor x) -> Tensor"
WRONG = """
int wrong(const ingot_tensor *x, ingot_tensor *y, ingot_error *error) {
  for (int64_t i = 0; i < ingot_count(x); i++) ((float *)y->data)[i] = 1;
  return !error;
}
"""


def library(code=""):
    return ingot.Library(f"scratch{next(NUMBERS)}", code=code)


def differentiable(x, y):
    return kit.swish(kit.leaky(kit.running_sum(x.t(), 0.5), y, 0.1, 5), 2.0)


def mixed(x, picks):
    first = kit.everything([x, kit.twice(x.t())], picks, [2, x.shape[0]], None, 'a"%s\\', flip=True)
    return first, kit.everything([], None, [], 2.5, "*/")


def inputs(rows=3):
    return torch.randn(rows, 4, requires_grad=True), torch.randn(4, 1, requires_grad=True)


def test_eager_computes_what_the_c_says():
    x, y = inputs()
    assert_same(kit.running_sum(x.t(), 2.0), 2 * x.t().flatten().cumsum(0).view(4, 3))
    leaky = torch.nn.functional.leaky_relu
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        a, b = x.t().to(dtype), y.to(dtype)
        assert_same(kit.leaky(a, b, 0.25, 5), leaky(a, 0.25) + 2 * b)
    (total, facts), (bias, others) = mixed(x.detach(), torch.tensor([7]))
    assert_same(total, 3 * x[-1, -1].detach() - 1)
    assert (facts.tolist(), bias.item(), others.tolist()) == ([7, 3, -5], 2.5, [-1, -1, ord("/")])
    total = torch.ones(3, 2)
    kit.accumulate(total[:, 0], torch.ones(3))
    assert total.tolist() == [[2, 1]] * 3


def test_they_pass_opcheck():
    x, y = inputs()
    for operator, arguments in [
        (kit.running_sum, (x, 2.0)),
        (kit.leaky, (x.t(), y, 0.1, 4)),
        (kit.swish, (x, 1.5)),
        (kit.accumulate, (torch.ones(3), torch.ones(3))),
        (kit.everything, ([x.detach()], None, [1], 2.0, "ab")),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_a_decomposition_has_the_gradient_of_its_parts():
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: kit.swish(x, 1.5), (x,))


def test_a_backward_must_give_a_gradient_for_each_tensor():
    add = library("").define(
        "add(Tensor x, Tensor y) -> Tensor", decomposition=torch.add, backward=lambda g, x, y: g
    )
    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(ingot.IngotError, match="gave 1 gradients"):
        add(x, torch.ones(2)).sum().backward()


def test_compiled_with_dynamic_sizes():
    rows = ({0: torch.export.Dim("rows", min=1, max=99)}, None)
    assert_matches_eager(differentiable, inputs(), dynamic_shapes=rows, other_inputs=[inputs(40)])
    picks = torch.tensor([4])
    given, more = (torch.randn(3, 4), picks), (torch.randn(1, 4), picks)
    assert_matches_eager(mixed, given, dynamic_shapes=rows, other_inputs=[more])


def test_a_written_input_is_written():
    def step(total, x):
        kit.accumulate(total, x)
        kit.accumulate(total[1:], total[:2] * 2)
        return total + 1

    assert_matches_eager(step, (torch.randn(3), torch.randn(3)))


def test_an_expression_fuses():
    def chain(x, y):
        return kit.leaky(x.exp() - 1, y, 0.1, 2).sum(1)

    assert kernel_count(checked_plan(chain, (torch.randn(9, 50), torch.randn(50)))) == 1


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_both_doors_train(door):
    assert_agrees(door(differentiable), differentiable, inputs)
    assert_agrees(door(mixed), mixed, lambda: (torch.randn(3, 4), torch.tensor([2])))


def test_gradients_of_a_build():
    x, y = inputs()
    model, vector = ingot.compile(differentiable, (x, y), gradients=True), torch.randn(4, 3)
    found = model["forward_vjp"](x.detach(), y.detach(), vector)["inputs"]
    assert_same(tuple(found.values()), torch.autograd.grad(differentiable(x, y), (x, y), vector))


def test_a_status_reaches_the_caller_with_its_text():
    def function(x):
        return kit.running_sum(x, -2.0)

    for run in (function, ingot.compile(function, (torch.ones(2),))):
        with pytest.raises(ingot.InputError, match=r"-2 is 100% wrong; status 7, in kit.+running"):
            run(torch.ones(2))


def test_a_dtype_that_the_c_does_not_take_is_refused():
    wide = torch.ones(2, dtype=torch.float64)
    with pytest.raises(ingot.InputError, match=r"takes 'x' as torch.float32, not torch.float64"):
        kit.running_sum(wide)
    with pytest.raises(ingot.UnsupportedError, match="add it to `dtypes`"):
        ingot.compile(kit.twice, (wide,))


def test_c_that_disagrees_with_its_schema_names_both_lines(tmp_path):
    source = tmp_path / "wrong.c"
    source.write_text("\n\nint f(const ingot_tensor *x, float y, ingot_tensor *z) { return 0; }\n")
    own = ingot.Library("disagrees", sources=source)
    wrong = own.define("f(Tensor x, float y) -> Tensor", c="f")
    message = r"wrong\.c:3:.*conflicting types.*test_operators\.py:\d+"
    with pytest.raises(ingot.ToolchainError, match=message):
        ingot.build(lambda x: wrong(x, 1.0), (torch.ones(1),), out=tmp_path / "out")
    with pytest.raises(ingot.ToolchainError, match=message):
        wrong(torch.ones(1), 1.0)
    typo = library().define("g(Tensor x) -> Tensor", expression="x + y")
    with pytest.raises(ingot.ToolchainError, match=r"test_operators\.py:\d+.*y"):
        ingot.compile(lambda x: typo(x), (torch.ones(1),))


def test_defining_twice_names_both_places():
    places = r"twice, at .*kit\.py:\d+ and at .*test_operators\.py:\d+"
    for again in (
        lambda: ingot.Library("kit"),
        lambda: kit.library.define("swish(Tensor x) -> Tensor", expression="x"),
        lambda: kit.library.define("Stack.pop() -> Tensor", c="stack_pop"),
        lambda: kit.library.define_class("Stack()", c="stack"),
        lambda: library().implement(kit.twice, expression="2 * x"),
    ):
        with pytest.raises(ingot.IngotError, match=places):
            again()


@pytest.mark.parametrize(
    ("schema", "ways", "message"),
    [
        ("nonsense", {"c": "f"}, "is no schema"),
        ("f(Tensor x", {"c": "f"}, "cannot define"),
        ("other::f(Tensor x) -> Tensor", {"c": "f"}, "not in this library's namespace"),
        ("f(Tensor x) -> Tensor", {}, "give an implementation"),
        ("f(Tensor x) -> Tensor", {"c": "g"}, "no C function g"),
        ("f(Tensor x) -> Tensor", {"c": "f(); evil"}, "name of a C function"),
        ("f(Tensor x) -> float", {"c": "f"}, "tensor of rank 0"),
        ("f(Tensor(a) x) -> Tensor(a)", {"c": "f"}, "may not share memory"),
        ("f(Device d) -> ()", {"c": "f"}, "C cannot take 'd'"),
        ("f(int n) -> Tensor", {"c": "f"}, "give `shape`"),
        ("f(Tensor x) -> Tensor", {"c": "f", "dtypes": {"y": torch.int8}}, "dtypes names 'y'"),
        ("f(Tensor[] x) -> Tensor", {"expression": "x"}, "takes tensors and numbers"),
        ("f(Tensor x, int n) -> Tensor", {"decomposition": lambda x: x}, "cannot define"),
    ],
)
def test_a_bad_definition_says_why_and_leaves_the_name_free(schema, ways, message):
    own = library("/* f */")
    with pytest.raises(ingot.IngotError, match=message):
        own.define(schema, **ways)
    assert own.define("f(Tensor x) -> Tensor", decomposition=lambda x: -x)(torch.ones(())) == -1


@pytest.mark.slow
@exports_objects
def test_two_models_with_one_library_link_into_one_program(tmp_path):
    for name in ("first", "second"):
        ingot.build(*kit.make(), out=tmp_path / name, name=name)
    program = tmp_path / "main.c"
    program.write_text(
        '#include "first/first.h"\n#include "second/second.h"\n'
        "int main(void) { first_model *a; second_model *b;\n"
        'return first_open("first/first.ingot", &a, 0) ||\n'
        'second_open("second/second.ingot", &b, 0); }'
    )
    libraries = ["first/libfirst.a", "second/libsecond.a", "-lm", "-pthread"]
    subprocess.run(["cc", program, *libraries], cwd=tmp_path, check=True)
    subprocess.run(["./a.out"], cwd=tmp_path, check=True)
    texts = b"".join(x.read_bytes() for x in (tmp_path / "first/src").iterdir())
    assert b"tests/library" not in texts


@pytest.mark.parametrize("way", [{"c": "wrong"}, {"expression": "x * 3"}])
def test_verify_blames_c_that_differs_from_the_eager_kernel(way, tmp_path):
    name = f"oracle{next(NUMBERS)}::double"
    double = torch.library.custom_op(name, lambda x: x * 2, mutates_args=(), schema=DOUBLE)
    double.register_fake(lambda x: torch.empty_like(x))
    library(WRONG).implement(double, **way)
    report = ingot.verify(lambda x: double(x.cumsum(0)).cumsum(0), (torch.ones(3),), out=tmp_path)
    assert not report.passed and any("double" in x for x in report.divergence.operators)
