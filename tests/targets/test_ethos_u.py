"""What Arm's Vela compiler leaves to the CPU of an Ethos-U55."""

import pytest
import torch
from torch import nn

import qat
from qat.runner.recipe import built_in_recipes, load_recipe
from qat.runner.running import make_model
from qat.tflite import vela
from tests.helpers import Net, assert_exact, calibrated, check_model, exported, op_counts

needs_vela = pytest.mark.skipif(not vela.is_installed(), reason="needs ethos-u-vela")

FEATURES = torch.linspace(-3, 3, 490).view(1, 1, 49, 10).sin()
# For each int8 recipe, an input and the arguments that make its model small.
RECIPES = {
    "digits": (FEATURES[:, :, :8, :8], {"width": 2}),
    "kws_dscnn": (FEATURES, {"width": 8, "blocks": 1}),
    "kws_lstm": (FEATURES, {"width": 8}),
    "kws_gru": (FEATURES, {"width": 8}),
    "kws_raw": ((3000 * FEATURES.view(1, -1)[:, :320]).short(), {"width": 4}),
    "fashion_resnet": (FEATURES[:, :, :8, :8], {}),
    "char_lstm": (torch.arange(32, 40)[None], {"width": 8, "layers": 1}),
}


def test_every_int8_recipe_is_listed():
    configs = {name: load_recipe(path).quantization for name, path in built_in_recipes().items()}
    assert RECIPES.keys() == {n for n, c in configs.items() if c.activations == c.weights == "int8"}


@needs_vela
@pytest.mark.parametrize("name", RECIPES)
def test_nothing_of_a_recipe_is_left(name):
    path, (x, arguments) = built_in_recipes()[name], RECIPES[name]
    overrides = [f"model_args.{key}={n}" for key, n in arguments.items()]
    overrides += ["quantization.target=ethos_u"] if name == "char_lstm" else []
    recipe = load_recipe(path, overrides)
    model = calibrated(make_model(recipe, path.parent), x, config=recipe.quantization)
    assert vela.estimate(exported(model, x, streaming=recipe.streaming)).cpu_ops == {}


@needs_vela
def test_nothing_of_tables_or_of_a_recurrent_layer_is_left():
    def forward(m, x):
        return m.norm(m.rnn(nn.functional.elu(x))[0]).softmax(-1)

    model, x = Net(forward, rnn=nn.RNN(4, 8), norm=nn.LayerNorm(8)), torch.randn(33, 1, 4)
    content = check_model(model, x, config=qat.Config(target="ethos_u"), steps=4)
    assert vela.estimate(content).cpu_ops == {}


@needs_vela
def test_nothing_of_a_gelu_transformer_for_micro_is_left():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu"), torch.randn(6, 1, 16)
    calibrated(model, x, config=qat.Config(target="micro"))
    assert vela.estimate(exported(model, x)).cpu_ops == {}


@needs_vela
def test_a_loop_compiles_with_its_step_on_the_npu():
    x, config = torch.randn(9, 1, 4), qat.Config(target="portable", recurrent_lowering="loop")
    left = vela.estimate(exported(calibrated(nn.GRU(4, 8), x, config=config), x)).cpu_ops
    assert left.keys() == {"WHILE", "LESS", "ADD", "SLICE", "DYNAMIC_UPDATE_SLICE"}


def test_a_python_loop_is_not_rolled():
    def forward(m, x):
        h = x[0]
        for frame in x.unbind():
            h = (m.dense(h) + frame).relu()
        return h

    model, x = Net(forward, dense=nn.Linear(4, 4)), torch.randn(12, 1, 4)
    calibrated(model, x, config=qat.Config("int16", target="ethos_u"))
    assert "WHILE" not in op_counts(assert_exact(model, x))


def test_int4_weights_are_refused():
    with pytest.raises(qat.QatError, match="Vela takes only int8 weights"):
        qat.prepare(nn.Linear(4, 4), torch.ones(1, 4), qat.Config(weights="int4", target="ethos_u"))
