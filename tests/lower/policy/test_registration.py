"""`ingot.decomposition`: what it takes, what it checks, and that the user's rule wins."""

import importlib
import re
import sys

import pytest
import torch
from torch.nn import functional

import ingot
from ingot import Decompositions, IngotError, UnsupportedError, decomposition
from ingot.lower.policy.public import policy_of
from ingot.lower.policy.user import user_rules
from tests.helpers.support import Interpreted, import_source

aten = torch.ops.aten
X = torch.linspace(-2, 2, 12).reshape(3, 4)


def run(function, *inputs, **request):
    policy = policy_of(Decompositions(**request))
    return Interpreted(import_source(function, inputs, policy=policy))(*inputs)


@pytest.mark.parametrize("name", [aten.gelu.default, aten.gelu, "gelu", "aten::gelu"])
def test_the_decorator_takes_any_name_and_returns_the_function(name):
    def gelu(x, *, approximate="none"):
        return x

    assert decomposition(name)(gelu) is gelu
    assert list(user_rules()) == [aten.gelu.default]


def test_a_rule_wins_over_a_lowering_in_a_compiled_model():
    decomposition(aten.tanh)(lambda x: x * 3)
    torch.testing.assert_close(ingot.compile(torch.tanh, (X,))(X), X * 3)


def test_the_user_comes_before_ingot_and_ingot_before_pytorch():
    def sources():
        policy = policy_of(Decompositions(experimental=True))
        return [x.source for x in policy.choices(aten.one_hot.default) if hasattr(x, "source")]

    assert sources()[:2] == ["ingot", "pytorch"]
    decomposition(aten.one_hot)(lambda x, count: NotImplemented)
    assert sources()[:3] == ["user", "ingot", "pytorch"]


def test_each_overload_has_its_own_rule():
    decomposition(aten.var.correction)(lambda x, dim, *, correction, keepdim: x.sum(dim))
    decomposition("aten.var.dim")(lambda x, dim, unbiased, keepdim: x.amax(dim))
    actual = run(
        lambda x: (aten.var.correction(x, [1]), aten.var.dim(x, [1]), aten.var.default(x)), X
    )
    torch.testing.assert_close(actual, (X.sum(1), X.amax(1), X.var()))


def test_a_rule_may_decline_some_shapes_or_dtypes():
    @decomposition(aten.neg)
    def neg(x):
        return x + 1 if x.ndim == 2 and x.is_floating_point() else NotImplemented

    actual = run(lambda *xs: [-x for x in xs], X, X[0], X.long())
    torch.testing.assert_close(actual, [X + 1, -X[0], -X.long()])


@pytest.mark.parametrize(
    "rule",
    [
        lambda a, b, *, alpha=1: a * b * alpha,
        lambda a, b, scale: a * b * scale,
        lambda a, b, scale, /: a * b * scale,
        lambda a, *, b, scale: a * b * scale,
        lambda a, b, spare=1, alpha=1: a * b * alpha * spare,
        lambda a, b, spare=1, **rest: a * b * rest["alpha"] * spare,
        lambda *args: args[0] * args[1] * args[2],
        lambda *args, **kwargs: args[0] * args[1] * kwargs["alpha"],
    ],
)
def test_parameters_count_by_position_and_not_by_name(rule):
    decomposition(aten.add.Tensor)(rule)
    add = user_rules()[aten.add.Tensor].function
    assert add(2, 3, alpha=5) == 30


def swapped(dim: int, x: torch.Tensor):
    return x


@pytest.mark.parametrize(
    ("operator", "rule", "text"),
    [
        (aten.gelu.default, lambda x: x, "no parameter for 'approximate'.*aten::gelu\\(Tensor"),
        (aten.relu.default, lambda x, y: x, "no argument for its parameter 'y'"),
        (aten.unsqueeze.default, swapped, "'dim' is not a tensor"),
        (aten.var, lambda x, unbiased: x, "name it: .*aten.var.correction"),
        (aten.relu_, lambda x: x, "in place"),
        (aten.relu, "relu", "must be a function"),
        ("rellu", abs, "did you mean 'aten.relu'"),
        (torch.relu, abs, "not an operator.*aten.relu"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_at_once(operator, rule, text):
    with pytest.raises(IngotError, match=text):
        decomposition(operator)(rule)
    assert not user_rules()


def test_a_category_is_one_word():
    with pytest.raises(IngotError, match="one word"):
        decomposition(aten.relu, category="aten.relu")


def test_a_duplicate_names_both_places():
    line = sys._getframe().f_lineno
    decomposition(aten.relu.default)(lambda x: x)
    with pytest.raises(IngotError, match="two decompositions") as raised:
        decomposition(aten.relu)(lambda x: x)
    assert re.findall(r"test_registration.py:(\d+)", str(raised.value)) == [
        str(line + 1),
        str(line + 3),
    ]


TEXT = "import ingot\n@ingot.decomposition('relu')\ndef {name}(x):\n    return {result}\n"


def relu_result():
    return user_rules()[aten.relu.default].function(None)


def test_a_cell_may_be_run_again_but_not_repeated_under_another_name():
    notebook = {"__name__": "__main__"}

    def run_cell(file, name, result):
        exec(compile(TEXT.format(name=name, result=result), file, "exec"), notebook)

    for file, result in (("<cell 1>", 1), ("<cell 1>", 1), ("<cell 2>", 2)):
        run_cell(file, "relu", result)
        assert relu_result() == result
    with pytest.raises(IngotError, match=r"<cell 2>:2.*<cell 3>:2"):
        run_cell("<cell 3>", "other", 3)


def test_a_module_may_be_reloaded_but_not_hold_two_rules_of_one_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_rules", raising=False)
    file = tmp_path / "my_rules.py"
    file.write_text(TEXT.format(name="_", result=1))
    module = importlib.import_module("my_rules")
    file.write_text("\n\n" + TEXT.format(name="_", result=2))
    importlib.reload(module)
    assert relu_result() == 2
    file.write_text(TEXT.format(name="_", result=3) * 2)
    with pytest.raises(IngotError, match="two decompositions"):
        importlib.reload(module)


def test_a_cycle_is_reported_although_a_lowering_could_end_it():
    decomposition(aten.sin)(lambda x: torch.cos(x))
    decomposition(aten.cos)(lambda x: torch.sin(x))
    path = "aten.sin.default -> aten.cos.default -> aten.sin.default"
    with pytest.raises(UnsupportedError, match=path):
        run(torch.sin, X)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (lambda x: x.sinn(), r"test_registration.py:\d+ \(AttributeError"),
        (lambda x: x[0], "in place of"),
    ],
)
def test_a_faulty_rule_is_not_hidden_by_the_lowering(rule, text):
    decomposition(aten.sin)(rule)
    with pytest.raises(UnsupportedError, match=text):
        run(torch.sin, X)


def test_a_rule_for_the_inner_name_of_a_layer_reaches_the_layer():
    decomposition(aten._softmax)(lambda x, dim, half_to_float: x + dim)
    torch.testing.assert_close(run(lambda x: functional.softmax(x, 1), X), X + 1)


@torch.library.custom_op("registration_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def test_a_rule_makes_a_custom_operator_compile():
    decomposition(triple)(lambda x: x + x + x)
    torch.testing.assert_close(run(lambda x: triple(x), X), triple(X))


def test_the_users_category_is_a_switch():
    decomposition(aten.tanh, category="rough")(lambda x: x.clamp(-1, 1))
    torch.testing.assert_close(run(torch.tanh, X), X.clamp(-1, 1))
    torch.testing.assert_close(run(torch.tanh, X, disable="rough"), X.tanh())


@pytest.mark.parametrize(
    "choice", [{"enable": "silu"}, {"disable": aten.silu}, {"disable": "activation"}]
)
def test_a_rule_that_overrides_a_choice_warns_whichever_came_first(choice):
    earlier = Decompositions(**choice)
    decomposition(aten.silu)(lambda x: x * 2)
    with pytest.warns(UserWarning, match="aten.silu.default at .* overrides") as caught:
        Decompositions(**choice)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="overrides"):
        policy = policy_of(earlier)
    model = Interpreted(import_source(functional.silu, X, policy=policy))
    torch.testing.assert_close(model(X), X * 2)
