"""Other people's trainers, each from the first step to an exported file."""

import copy

import pytest
import torch
import torch.nn.functional as F

import qat
from tests.helpers import assert_exact, exported, images, ranges, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore", "error::qat.QatWarning")


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def decibels(actual, expected):
    return 20 * (expected.norm() / (actual - expected).norm()).log10().item()


def in_float(model, twin):
    """`twin`, which is not prepared, with the weights of `model`."""
    twin.load_state_dict({k: x for k, x in model.state_dict().items() if "_qat." not in k})
    return twin.eval()


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert(transformers):
    config = transformers.BertConfig(vocab_size=20, intermediate_size=16, **SMALL)
    tokens = torch.randint(1, 20, (16, 6))
    mask = (torch.arange(6) < torch.randint(3, 7, (16, 1))).long()
    inputs = {"input_ids": tokens * mask, "attention_mask": mask}
    return transformers.BertForSequenceClassification(config), inputs


@pytest.mark.parametrize("bf16", [False, True])
def test_transformers_trainer_keeps_the_best_model_and_resumes(bf16, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    start, inputs = bert(transformers)
    rows = [{**{k: x[i] for k, x in inputs.items()}, "labels": i % 2} for i in range(16)]
    files = {}

    def fit(**options):
        model = qat.prepare(copy.deepcopy(start))

        def score(_):
            step = trainer.state.global_step
            files[step] = exported(model, inputs)
            return {"score": float(step == 4)}

        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            bf16=bf16,
            learning_rate=1e-4,
            num_train_epochs=3,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            metric_for_best_model="score",
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=score
        )
        trainer.train(**options)
        return trainer

    trainer = fit()
    content = exported(trainer.model, inputs)
    assert files[2] != files[4] == content != files[6]
    assert (
        qat.verify(
            trainer.model, qat.export(trainer.model, tmp_path / "m", inputs).path, [inputs]
        ).mismatches
        == 0
    )
    with torch.no_grad():
        expected = in_float(trainer.model, copy.deepcopy(start))(**inputs).logits
        assert decibels(trainer.model.eval()(**inputs).logits, expected) > 25

    trainer.save_model(tmp_path / "best")
    for folder in "best", "checkpoint-4":
        assert (
            exported(qat.prepare(type(start).from_pretrained(tmp_path / folder)), inputs) == content
        )
    last = files.pop(6)
    fit(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert files[6] == last


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("is_first", [True, False], ids=["qat first", "accelerate first"])
def test_accelerate_trains_in_bf16_and_resumes(is_first, accelerator, tmp_path):
    model, x, labels = small_cnn(), images(), torch.arange(8) % 5
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    model, optimizer = accelerator.prepare(qat.prepare(model) if is_first else model, optimizer)
    model = model if is_first else qat.prepare(model)
    types = set()
    model[0].register_forward_hook(lambda m, _, y: types.add(y.dtype) if m.training else None)

    def fit():
        for _ in range(3):
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model.train()(x), labels))
            optimizer.step()
        return exported(model, x)

    saved = fit()
    accelerator.save_state(tmp_path)
    content = fit()
    accelerator.load_state(tmp_path)
    assert exported(model, x) == saved != content
    assert fit() == content == assert_exact(model, x)
    assert types == {torch.bfloat16}
    assert {int(row[2]) for row in ranges(model).values()} == {6}
    assert decibels(model(x), in_float(model, small_cnn())(x)) > 25
    for keep in True, False:
        plain = accelerator.unwrap_model(model, keep_fp32_wrapper=keep)
        assert assert_exact(plain, x) == assert_exact(copy.deepcopy(plain), x) == content
