import sys

import pytest

from qat import Config, QatError, Rule
from qat.runner.recipe import Recipe, built_in_recipes, find_recipe, import_callable, load_recipe


@pytest.fixture(autouse=True)
def _restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in "models", "twice":
        sys.modules.pop(name, None)


def test_the_built_in_recipes_name_things_that_exist():
    assert {"digits", "kws_dscnn"} <= set(built_in_recipes())
    for path in built_in_recipes().values():
        recipe = load_recipe(path)
        assert callable(import_callable(recipe.model, path.parent))
        assert callable(import_callable(recipe.data, path.parent))


def test_overrides_are_typed_and_leave_their_neighbours_alone():
    overrides = [
        "qat.lr=1e-5",
        "model_args.width=8",
        "quantization.rules=[{match: classifier, quantize: false}]",
    ]
    path = find_recipe("digits")
    recipe = load_recipe(path, overrides)
    assert (recipe.qat.lr, recipe.model_args) == (1e-5, {"width": 8})
    assert recipe.quantization == Config(
        target="portable", rules=[Rule("classifier", quantize=False)]
    )
    assert recipe.qat.epochs == load_recipe(path).qat.epochs


def test_later_keys_stay_out_of_the_digest_that_earlier_runs_stored():
    assert repr(Recipe().qat) == (
        "QatPhase(epochs=3, lr=0.0003, weight_decay=0.01, clip_norm=0, freeze_epochs=1, "
        "delay_epochs=0, distillation=0, temperature=2)"
    )


def test_a_task_in_capitals():
    assert load_recipe(find_recipe("digits"), ["task=Classification"]).task == "classification"


def test_quoted_numbers_and_an_empty_description_are_understood(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("version: '1'\ndescription:\nmodel: a:b\ndata: a:c\nqat: {lr: '1e-5'}")
    recipe = load_recipe(path)
    assert (recipe.version, recipe.description, recipe.qat.lr) == (1, "", 1e-5)


def test_an_override_does_not_reach_through_a_yaml_alias(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("model: a:b\ndata: a:c\nfloat: &both {epochs: 2}\nqat: *both")
    recipe = load_recipe(path, ["qat.epochs=7"])
    assert (recipe.float.epochs, recipe.qat.epochs) == (2, 7)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("qat.epoch=1", "Did you mean 'qat.epochs'"),
        ("epochs=1", "Did you mean 'qat.epochs'"),
        ("quantization.wieghts=int8", "Did you mean 'weights'"),
        ("seed", "key=value"),
        ("batch_size.x=1", "batch_size has no keys"),
        (f"seed={2**64}", "seed must be"),
        ("qat=3", "must hold keys and values"),
        ("qat.epochs=1.5", "whole number"),
        ("qat.epochs=true", "whole number"),
        ("float.lr=0,01", "must be a number"),
        ("float.lr=-1", "zero or more"),
        ("float.lr=.nan", "zero or more"),
        ("batch_size=0", "at least 1"),
        ("qat={tune_snr_db: 30}", "needs qat.tune: true"),
        ("model=3", "must be text"),
        ("model=''", "names no model"),
        ("version=2", "has version 2"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(QatError, match=message):
        load_recipe(find_recipe("digits"), [override])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("model", "not an import path"),
        ("models/net.py:make", "not an import path"),
        ("absent_module:make", "cannot import"),
        ("qat_recipes.models:dscnn", "Did you mean 'ds_cnn'"),
    ],
)
def test_a_bad_import_path_is_named(path, message, tmp_path):
    with pytest.raises(QatError, match=message):
        import_callable(path, tmp_path)


def test_a_module_beside_the_recipe_comes_before_an_installed_one(tmp_path, monkeypatch):
    for place in "installed", "beside":
        (tmp_path / place).mkdir()
        (tmp_path / place / "twice.py").write_text(f"def place(): return {place!r}")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    assert import_callable("twice:place", tmp_path / "beside")() == "beside"


def test_a_built_in_recipes_modules_do_not_hide_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text("def digits_cnn(): return 'mine'")
    assert import_callable("models:digits_cnn", find_recipe("digits").parent)() == "mine"
