import dataclasses

import pytest
from torch import nn

from qat import Config, QatError, Rule
from qat.config import assign_rules


@pytest.fixture
def from_yaml(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return Config.from_yaml(tmp_path / "config.yaml")

    return read


def rules_in_force(*rules):
    model = nn.ModuleDict(
        {"features": nn.Sequential(nn.Conv2d(1, 1, 1), nn.Linear(1, 1)), "head": nn.Linear(1, 1)}
    )
    return assign_rules(Config(rules=rules), dict(model.named_modules()))


def test_a_config_is_frozen_and_keeps_no_list_of_the_callers():
    rules = [Rule("head")]
    config = Config(rules=rules)
    rules.clear()
    assert config.rules == (Rule("head"),)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.weights = "int4"


def test_one_training_input_is_not_split_into_letters():
    assert Config(training_inputs="truth").training_inputs == ("truth",)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Config(activation="int8"), "'activation'. Did you mean 'activations'"),
        (lambda: Config(zzz=1), "Choose from: activations, "),
        (lambda: Config(weights="int3"), "weights='int3' is not supported. Use 'int8'"),
        (lambda: Config(per_channel_dense="false"), "Use True or False"),
        (lambda: Config(rules=["head"]), "list of Rule"),
        (lambda: Rule("head", quantise=False), "Did you mean 'quantize'"),
        (lambda: Rule("head", quantize=None), "Use True or False"),
        (lambda: Rule(nn.ReLU()), "name glob or a module class"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(QatError, match=message):
        make()


def test_a_rule_covers_the_modules_inside_its_match():
    assert set(rules_in_force(Rule("feat*"))) == {"features", "features.0", "features.1"}


def test_the_first_matching_rule_wins():
    by_type, by_name = Rule(nn.Linear, quantize=False), Rule("features.*")
    assert rules_in_force(by_type, by_name)["features.1"] is by_type
    assert rules_in_force(by_name, by_type)["features.1"] is by_name
    assert rules_in_force(by_name, by_type)["head"] is by_type


@pytest.mark.parametrize(
    ("match", "message"),
    [("haed", "matches nothing.*Did you mean 'head'"), (nn.GRU, "GRU matches nothing")],
)
def test_a_rule_that_matches_nothing_is_refused(match, message):
    with pytest.raises(QatError, match=message):
        rules_in_force(Rule(match))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_has_the_same_fields(from_yaml, encoding, newline):
    lines = [
        "weights: INT8",
        "per_channel_dense: false",
        "training_inputs: [truth]",
        "rules:",
        "  - {match: 'tête.*', quantize: false}",
        "  - match: 3",
    ]
    assert from_yaml(newline.join(lines), encoding) == Config(
        rules=[Rule("tête.*", quantize=False), Rule("3")],
        per_channel_dense=False,
        training_inputs=["truth"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- weights", "holds a list"),
        ("weights: [", "not valid YAML"),
        ("weights: 2024-13-45", "not valid YAML"),
        ("weights: int8\nweights: int8", "duplicate key"),
        ("wieghts: int8", "Did you mean 'weights'"),
        ("cls: 1", "unknown Config key 'cls'"),
        ("rules: [head]", "each with a 'match' key"),
        ("rules: [{match: 1.10}]", "in quotes"),
    ],
)
def test_bad_yaml_is_named(from_yaml, text, message):
    with pytest.raises(QatError, match=message):
        from_yaml(text)


def test_a_missing_yaml_file_is_named(tmp_path):
    with pytest.raises(QatError, match=r"absent\.yaml: No such file"):
        Config.from_yaml(tmp_path / "absent.yaml")
