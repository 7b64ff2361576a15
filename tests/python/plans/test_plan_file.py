import json
import re

import pytest

from narrowbit import Plan
from narrowbit._plan import CalibrationRecord, Rule
from plans.support import plan_of

PLAN = Plan(
    (Rule("model.layers.0.mlp.down_proj", "int8"), Rule("*", "int4")),
    (Rule("layers.1.self_attn", "int8"),),
    ("o_proj",),
    CalibrationRecord("Bücher.txt", "0f" * 32),
)
GOOD = plan_of({"*": "int8"})


def test_round_trip_with_a_rule_on_each_line(tmp_path):
    PLAN.save(tmp_path / "plan.json")
    text = (tmp_path / "plan.json").read_text()
    assert '    {"pattern": "*", "scheme": "int4"}' in text.splitlines()
    assert json.loads(text) == PLAN.to_dict()
    assert Plan.load(tmp_path / "plan.json") == Plan.from_dict(PLAN.to_dict()) == PLAN
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    file = tmp_path / "plan.json"
    PLAN.save(file)

    def fill_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_disk)
    with pytest.raises(OSError, match=r"plan\.json: No space"):
        Plan.from_dict(GOOD).save(file)
    assert (Plan.load(file), [*tmp_path.iterdir()]) == (PLAN, [file])


REFUSALS = [
    ('{"version": 1,\n"rules": [,]}', "not valid JSON: Expecting value: line 2"),
    ('{"version": 1, "rules": [], "rules": []}', "'rules' comes twice"),
    ("\n", "holds no text"),
    ([], "needs to be an object with version and rules"),
    ({"rules": []}, "lacks 'version'"),
    (GOOD | {"version": 2, "new": 0}, "version is 2, but this narrowbit reads only 1"),
    (GOOD | {"version": True}, "version is True"),
    (GOOD | {"Skips": []}, "unknown key 'Skips'; did you mean 'skip'?"),
    (GOOD | {"rules": {"*": "int8"}}, "rules is {'*': 'int8'}, but needs to be a list"),
    (GOOD | {"rules": ["*"]}, "rule 1 is '*', but needs to be an object"),
    (GOOD | {"rules": [{"pattern": "*"}]}, "rule 1 lacks 'scheme'"),
    (GOOD | {"rules": [{"pattern": 0, "scheme": "int8"}]}, "rule 1: pattern is 0"),
    (plan_of({"": "int8"}), "rule 1: pattern is ''"),
    (plan_of({"*" * 10**4: "int8"}), "rule 1: pattern is '***"),
    (plan_of({"a": "int8", "b": "int3"}), "rule 2 ('b') has scheme 'int3', but needs one of float"),
    (plan_of({"*": ["int8"]}), "has scheme ['int8']"),
    (plan_of({"*": "nf4"}), "no standard format holds with others; use int4"),
    (plan_of({}, {"*": "fp8"}), "attention rule 1 ('*') has scheme 'fp8'"),
    (GOOD | {"skip": "o_proj"}, "skip is 'o_proj', but needs to be a list"),
    (GOOD | {"skip": [None]}, "skip entry 1 is None"),
    (GOOD | {"calibration": "self"}, "calibration is 'self', but needs to be an object"),
    (GOOD | {"calibration": {"source": "none"}}, "leave the record out"),
    (GOOD | {"calibration": {"source": "self", "sha256": "abc"}}, "needs 64"),
]


@pytest.mark.parametrize(("content", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_refusals_name_the_file_and_the_cause(content, cause, tmp_path):
    file = tmp_path / "plan.json"
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        Plan.load(file)
    [line] = str(caught.value).splitlines()
    assert line.startswith(str(file))
    assert len(line) < 500
