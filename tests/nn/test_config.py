import copy
import pickle

import pytest
import torch
from torch import nn

import qat
from qat import Config, Rule
from tests.helpers import assert_exact, calibrated, exported

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")
WIDE, NARROW = Config(activations="int16"), Config(weights="int4")
MODULES = [
    ("Linear", (6, 4), (8, 6)),
    ("Conv1d", (4, 6, 3), (8, 4, 9)),
    ("Conv2d", (3, 4, 3), (8, 3, 6, 6)),
    ("Sigmoid", (), (8, 6)),
    ("Tanh", (), (8, 6)),
    ("Softmax", (-1,), (8, 6)),
    ("LSTM", (3, 4), (3, 8, 3)),
    ("GRU", (3, 4), (3, 8, 3)),
    ("LSTMCell", (3, 4), (8, 3)),
    ("GRUCell", (3, 4), (8, 3)),
]


def types(model):
    return [(layer.dtype, layer.weight_dtype) for layer in qat.summary(model).layers]


def around(module):
    return nn.Sequential(nn.Linear(6, 6), module)


@pytest.mark.parametrize(("name", "args", "shape"), MODULES)
def test_alone_it_is_pytorchs_module_prepared_with_that_config(name, args, shape):
    plain, ours = getattr(nn, name)(*args), getattr(qat.nn, name)(*args, config=WIDE)
    x = torch.randn(shape)
    ours.load_state_dict(plain.state_dict())
    qat.calibrate(ours, [x], check=False)
    assert types(ours)[0] == ("int16", None)
    assert exported(ours, x) == exported(calibrated(plain, x, config=WIDE), x)


def test_fake_quantize_takes_a_type_and_a_range():
    module = qat.nn.FakeQuantize(config=Config("int16", input_ranges={"input": (-1, 1)}))
    x = torch.tensor([-3.0, 1 / 32768, 0.5])
    assert module(x).tolist() == [-1, 1 / 32768, 0.5]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_it(copied):
    module, x = qat.nn.Linear(6, 4, config=NARROW), torch.randn(8, 6)
    qat.calibrate(module, [x])
    twin = copied(module)
    assert types(twin)[-1] == ("int8", "int4")
    assert assert_exact(twin, x) == exported(module, x)
    assert b"qat.config" not in pickle.dumps(module)
    with pytest.warns(qat.QatWarning, match="'1' was made with another Config"):
        qat.prepare(around(twin))


def test_a_state_dict_records_it():
    model, same = (around(qat.nn.Linear(6, 4, config=NARROW)) for _ in range(2))
    model(x := torch.randn(8, 6))
    same.load_state_dict(model.state_dict())
    assert same.eval()(x).equal(model.eval()(x))
    with pytest.warns(qat.QatWarning, match="saved with another Config: weights='int4', not 'i"):
        around(qat.nn.Linear(6, 4)).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("own", "models", "difference"),
    [
        (NARROW, Config(), "weights='int4', not 'int8'"),
        (Config(), NARROW, "weights='int8', not 'int4'"),
        (NARROW, Config(rules=[Rule("0", weights="int4")]), "weights='int4', not 'int8'"),
        (Config(target="xnnpack"), Config(), "target='xnnpack', not 'reference'"),
        (Config(), Config(rules=[Rule("1", quantize=False)]), "quantize=True, not False"),
        (Config(rules=[Rule("", headroom=2)]), Config(), "headroom=2.0, not None"),
        (*[Config(input_ranges={"input": (-4, 4)})] * 2, "input_ranges=[^;]*, not None"),
    ],
)
def test_the_models_config_takes_over_with_a_warning(own, models, difference):
    model, plain = around(qat.nn.Linear(6, 4, config=own)), around(nn.Linear(6, 4))
    plain.load_state_dict(model.state_dict(), strict=False)
    with pytest.warns(qat.QatWarning, match=f"^module '1' was made with .*: {difference}. It"):
        qat.prepare(model, config=models)
    qat.calibrate(model, [x := torch.randn(8, 6)])  # and it warns only once
    assert exported(model, x) == exported(calibrated(plain, x, config=models), x)


@pytest.mark.parametrize(
    ("own", "models"),
    [
        (None, NARROW),
        (NARROW, Config(rules=[Rule("1", weights="int4")])),
        (NARROW, Config(weights="int4", training_inputs=["y"], input_ranges={"input": (-4, 4)})),
    ],
)
def test_there_is_no_warning_if_nothing_is_overridden(own, models):
    model = calibrated(around(qat.nn.Linear(6, 4, config=own)), torch.randn(8, 6), config=models)
    assert types(model)[-1] == ("int8", "int4")


def test_preparing_the_module_itself_and_adding_it_later_warn_too():
    with pytest.warns(qat.QatWarning, match="^the model was made with another Config"):
        qat.prepare(qat.nn.Linear(6, 4, config=NARROW))
    model = qat.prepare(around(nn.ReLU())).append(qat.nn.Linear(6, 4, config=NARROW))
    with pytest.warns(qat.QatWarning, match="^module '2' was made with another Config"):
        model(torch.randn(8, 6))


def test_as_an_error_the_warning_leaves_the_module_as_it_was():
    model = around(qat.nn.Linear(6, 4, config=NARROW))
    with pytest.raises(qat.QatWarning):
        qat.prepare(model)
    model(torch.randn(8, 6))
    assert types(model[1])[-1] == ("int8", "int4")


@pytest.mark.parametrize(
    ("args", "config", "message"),
    [
        ((), {"weights": "int4"}, "config must be a qat.Config, not dict"),
        ((NARROW,), None, "takes its Config by keyword"),
        ((), Config(rules=[Rule("head")]), "the rule for 'head' matches nothing"),
        ((), Config(range_estimator="learned"), "give that Config to qat.prepare"),
    ],
)
def test_refusals(args, config, message):
    with pytest.raises(qat.QatError, match=message):
        qat.nn.Linear(6, 4, *args, config=config)
