import itertools
import random
import re
from fnmatch import fnmatchcase

import pytest
from torch import nn

import narrowbit
from narrowbit._nn import SCHEMES
from narrowbit._plan import Rule
from narrowbit._plan.plan import plan_for
from narrowbit._quantize import plan_candidates, quantize_with_report, usable_schemes
from narrowbit._selection.patterns import Names
from plans.support import families, plan_of
from tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("error:plan")


def test_the_first_match_wins_and_the_rest_stays_float():
    model = tiny_model()
    rules = {"0.mlp.down_proj": "float", "layers.0": "fp8", "layers.?.mlp": "int8"}
    report = quantize_with_report(model, plan_of(rules, skip=["o_proj"]))
    first = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    assert families(model) == {f"model.layers.0.{name}_proj": "fp8" for name in first} | {
        f"model.layers.1.mlp.{name}_proj": "int8" for name in ("gate", "up", "down")
    }
    assert report.kept_float["model.layers.1.self_attn.q_proj"] == "by the plan"
    share = 3 * 64 * 160 / sum(tensor.numel() for tensor in tiny_model().parameters())
    assert f"Gave 3 layers int8: {share:.1%} of the weights" in report.summary()


def test_a_layer_that_its_scheme_cannot_take_is_reported():
    model = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 8))
    assert plan_candidates(model, None).layers.keys() == {"0", "1"}
    assert usable_schemes(model, [SCHEMES["int4"]]) == {"0": [SCHEMES["int4"]], "1": []}
    report = quantize_with_report(model, plan_of({"*": "int4"}))
    assert report.kept_float == {"1": "int4 needs a multiple of 32 inputs"}


@pytest.mark.parametrize(
    ("plan", "options", "cause"),
    [
        (plan_of({"dwn_proj": "float", "*": "int8"}), {}, "'dwn_proj' (float) matches no layer"),
        (plan_of({"input_layernorm": "int8"}), {}, "matches no layer"),
        (plan_of({"lm_head": "int8", "*": "int4"}), {}, "cannot take: lm_head (output head)"),
        (plan_of({"mlp": "int8"}, skip=["mlp"]), {}, "(named in `skip`)"),
        (plan_of({"*": "int8"}, skip=["typo"]), {}, "plan: `skip` has 'typo'"),
        (plan_of({"*": "float"}), {}, "plan needs a layer to quantize"),
        (plan_of({}), {}, "plan needs a layer to quantize"),
        (plan_of({"k_proj": "int8", "*": "int4"}), {}, "(q_proj int4, k_proj int8, v_proj int4)"),
        (plan_of({"up_proj": "int8"}), {}, "(gate_proj float, up_proj int8)"),
        (plan_of({"*": "int8"}, {"mlp": "int8"}), {}, "'mlp' (int8) matches no attention block"),
        (plan_of({"*": "int8-static"}), {}, "int8-static needs sample inputs"),
        (plan_of({"*": "int8-weight"}), {"calibration": "self"}, "needs to be None for a plan"),
        (plan_of({"*": "int8"}), {"skip": ["mlp"]}, "`skip` cannot go with a plan"),
        (plan_of({"*": "int8"}), {"include": ["mlp"]}, "`include` cannot go with a plan"),
        (plan_of({"*": "int8"}), {"attention": "int8"}, "`attention` cannot go with a plan"),
    ],
)
def test_refusals_leave_the_model_float(plan, options, cause):
    model = tiny_model()
    with pytest.raises(ValueError, match=re.escape(cause)):
        narrowbit.quantize(model, plan, **options)
    assert not families(model)


def test_only_a_shadowed_rule_gets_a_warning():
    plan = plan_of({"lm_head": "float", "*": "int4", "down_proj": "int8"})
    with pytest.warns(UserWarning, match="has no effect") as caught:
        narrowbit.quantize(tiny_model(), plan)
    assert ["'down_proj'" in str(warning.message) for warning in caught] == [True]


def test_plan_for_names_only_the_exceptions():
    schemes = {"a": "int4", "b": "float", "c[0]": "int8", "d": "int4", "e": "float", "f": "float"}
    plan = plan_for(schemes, {"x": "float", "y": "float", "z": "int8"}, sensitive={"e", "f"})
    assert plan.rules == (Rule("b", "float"), Rule("c[[]0]", "int8"), Rule("*", "int4"))
    assert plan.attention == (Rule("z", "int8"),)


@pytest.mark.parametrize("seed", range(20))
def test_plan_for_reproduces_names_that_match_one_another(seed):
    def tree(depth):
        children = {name: nn.Linear(32, 8) for name in ("out", "o*", "[o]ut")}
        return nn.ModuleDict(children | ({"block": tree(depth - 1)} if depth else {}))

    model, choose = tree(2), random.Random(seed).choice
    names = plan_candidates(model, None).layers
    schemes = {name: choose(["float", "int8", "int4"]) for name in names}
    narrowbit.quantize(model, plan_for(schemes, {}))
    assert families(model) == {name: own for name, own in schemes.items() if own != "float"}


def test_a_name_covers_what_it_would_as_a_glob():
    paths = itertools.product(["a", "ab", "1", "11"], repeat=3)
    names = sorted({".".join(path[:length]) for path in paths for length in range(4)})
    index = Names(names)
    for pattern in [*names, "b", "a.", ".a", "a..1"]:
        expected = [name for name in names if name and fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        assert index.covered_by(pattern) == expected, pattern
