"""The Triton kernels against plain PyTorch. A GPU also takes sizes that fill it."""

import copy
import math
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import qat
from benchmarks.harness import as_cuda_graph, training_step
from qat.core.op import FusedOpSpec
from qat.errors import QatWarning
from qat.kernels import fast_paths, reference
from qat.kernels.dampening import dampened
from qat.kernels.fake_quant import UNBOUNDED, fake_quantize
from qat.kernels.integer import Rescaling, Rounding, integers_of, reals_of
from qat.kernels.norm import normalize
from qat.kernels.products import Products
from qat.kernels.recurrent import exact
from qat.kernels.weights import round_rows
from qat.numerics.scales import QScheme, QuantParams
from qat.ops.folding import training_scales
from qat.ops.weighted import LINEAR
from qat.quantizers.observer import Observer
from qat.quantizers.opening import open_call
from qat.quantizers.weights import WeightQuantizer
from qat.quantizers.windows import advance
from qat.targets import TARGETS
from tests.helpers import calibrated, images, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
QPARAMS = torch.tensor([0.03, -50, 100])


def on_a_gpu(*cases):
    return list(cases) if torch.cuda.is_available() else []


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("offset", [-9, 0, 9])
@pytest.mark.parametrize("bad", [None, 0, 2500, -1])
def test_extremes_are_merged_whichever_program_meets_them(gpu, offset, bad):
    x, seen = torch.randn(3 * 2048) + offset, None
    if bad is not None:
        x[bad] = math.inf
    for part in x[:5000], x[5000:]:
        seen = fake_quantize(part.to(gpu), QPARAMS.to(gpu), seen=seen)[1]
    assert_equal(seen, reference.fake_quantize(x, QPARAMS[None], None, *UNBOUNDED)[2])


@pytest.mark.parametrize("shape", [(5, 1), (5, 130, 3, 3), *on_a_gpu((512, 512, 3, 3))])
@pytest.mark.parametrize("has_norm", [True, False])
@pytest.mark.parametrize(
    ("bits", "input_bits", "input_scale"), [(8, 8, 0.02), (4, 16, 1e-9), (8, 8, 0)]
)
def test_weights(gpu, shape, has_norm, bits, input_bits, input_scale):
    weight, (bias, mean, gain, shift) = torch.randn(shape), torch.randn(4, shape[0])
    weight[0], gain[1], gain[2], weight[3] = 0, 0, 1e-9, weight[3] * 1e-8
    norm = [mean, torch.rand(shape[0]), gain, shift] * has_norm
    parameters, eps = [weight, bias if input_scale else None, *norm], 1e-5 if has_norm else None
    spec = FusedOpSpec(LINEAR, None, TARGETS["reference"], norm_eps=eps, bits=input_bits)
    quantizer, qparams = WeightQuantizer(bits), torch.tensor([input_scale, -1.0, 1.0])
    expected = training_scales(spec, quantizer, parameters, qparams[0], qparams[0])

    moved = [p if p is None else p.to(gpu) for p in parameters]
    given = moved, eps, qparams, input_bits, quantizer.limit
    moved[0].requires_grad_()
    ours, scales = round_rows(*given, None, True)
    torch.testing.assert_close(scales.cpu(), expected, rtol=1e-6, atol=0)
    rows = F.pad(scales.cpu()[:, None], (0, 2), value=quantizer.limit) * torch.tensor([1, -1, 1])
    assert_equal(ours, reference.fake_quantize(weight, rows, 0, *UNBOUNDED)[0])
    assert ours.movedim(1, -1).is_contiguous()
    gradient = torch.randn_like(ours)
    plain = dampened(moved[0], scales, 0, quantizer.limit)  # which for int8 is the weight itself
    assert_equal(*(torch.autograd.grad(y, moved[0], gradient)[0] for y in (ours, plain)))
    coarse = round_rows(*given, 2 * scales, False)[0]
    rows[:, 0] *= 2
    assert_equal(coarse, reference.fake_quantize(weight, rows, 0, *UNBOUNDED)[0])


def norm_case(shape, device, offset=0.0, dtype=torch.float32):
    x = (torch.randn(shape[0], *shape[2:], shape[1]) * 2 + offset).movedim(-1, 1)
    mean, weight, bias = torch.randn(3, shape[1])
    parameters = [p.to(device, copy=True) for p in (mean, torch.rand(shape[1]) + 1, weight, bias)]
    x = x.to(device, dtype)
    for leaf in x, *parameters[2:]:
        leaf.requires_grad_()
    return x, parameters


@pytest.mark.parametrize(
    ("shape", "training", "bounds", "dtype"),
    [
        ((3, 1), True, UNBOUNDED, torch.float32),
        ((3, 40, 5, 5), True, (0.0, math.inf), torch.float32),
        ((3, 5, 7), False, (-1.0, 1.0), torch.float32),
        ((9, 5), True, (0.0, 6.0), torch.bfloat16),
        ((9, 5), True, UNBOUNDED, torch.float16),
        *on_a_gpu(
            ((64, 64, 28, 28), True, (0.0, 6.0), torch.float32),
            ((64, 24, 31, 17), True, UNBOUNDED, torch.float32),
            ((8, 1280, 4, 4), False, (0.0, 6.0), torch.bfloat16),
        ),
    ],
)
def test_batch_norm(gpu, shape, training, bounds, dtype):
    x, parameters = norm_case(shape, gpu, dtype=dtype)
    statistics, qparams = [p.double() for p in parameters[:2]], QPARAMS.to(gpu)
    wide = [each.detach().double().requires_grad_() for each in (x, *parameters[2:])]
    plain = F.batch_norm(wide[0], *statistics, *wide[1:], training, 0.2, 1e-3)
    norm = normalize(x, parameters, 1e-3, training, 0.2)
    torch.testing.assert_close(norm.rounded()[0], plain.to(dtype))
    torch.testing.assert_close(parameters[:2], [p.float() for p in statistics])

    # From the same values, or one in a million would round the other way.
    unrounded = norm._replace(x=x.float()).rounded()[0].detach()
    theirs, passes, their_range = reference.fake_quantize(unrounded, qparams[None], None, *bounds)
    ours, min_max = norm.rounded(qparams, bounds)
    assert_equal((ours, min_max), (theirs.to(dtype), their_range))
    gradient = torch.randn(shape).to(x)
    found = torch.autograd.grad(ours, (x, *parameters[2:]), gradient)
    for a, b in zip(
        found, torch.autograd.grad(plain, wide, gradient.double() * passes), strict=True
    ):
        error = max(1e-5, torch.finfo(a.dtype).eps) * max(1, float(b.abs().max()))
        torch.testing.assert_close(a.double(), b, rtol=0, atol=error)


def test_batch_norm_sums_more_tiles_than_it_has_programs(gpu, monkeypatch):
    monkeypatch.setattr("qat_triton_kernels.norm._PROGRAMS", 2)
    x, parameters = norm_case((700, 3), gpu, offset=1e4)  # a large mean must not hide the variance
    y = normalize(x, parameters, 1e-5, True, 1.0).rounded()[0]
    torch.testing.assert_close(parameters[1], x.detach().double().var(0).float())
    assert torch.autograd.grad(y.sum(), parameters[3])[0].tolist() == [700] * 3


def test_nan_reaches_the_result_of_batch_norm_and_not_its_statistics(gpu):
    x, parameters = norm_case((4, 3), gpu)
    x.data[1, 1], before = math.nan, parameters[0].clone()
    y, min_max = normalize(x, parameters, 1e-5, True, 0.1).rounded(QPARAMS, (0.0, 6.0))
    assert y.isnan().all(0).tolist() == (parameters[0] == before).tolist() == [False, True, False]
    assert min_max.isnan().all()


def test_second_derivatives_of_batch_norm(gpu):
    x, parameters = norm_case((8, 3), gpu)
    plain, penalties = F.batch_norm(x, None, None, *parameters[2:], True), []
    for y in plain, normalize(x, parameters, 1e-5, True, 0.1).rounded()[0]:
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        penalties.append(torch.autograd.grad(slope.square().sum(), parameters[2]))
    torch.testing.assert_close(*penalties, rtol=1e-4, atol=1e-5)


def random_table(rows=300):
    table = torch.randn(rows, 3) * 10 ** torch.randint(-12, 12, (rows, 1)).float()
    table[:, :2], table[:, 2] = table[:, :2].sort().values, torch.randint(20, (rows,))
    table[:9, 1] = 2.0 ** torch.arange(-1, 8)
    table[:9, 0], table[9, :2] = -table[:9, 1], 0
    return table


@pytest.mark.parametrize("qscheme", QScheme)
def test_qparams(gpu, qscheme):
    table = random_table()
    expected = qscheme.qparams(table[:, 0], table[:, 1]).where(table[:, 2:] > 0, 0)
    assert_equal(torch.ops.qat.calculate_qparams(table.to(gpu), qscheme.name, None), expected)


def test_a_call_opens_with_the_observers_qparams(gpu):
    observer, rng = Observer(), random.Random(0)
    observer.add(map(str, range(300)))
    observer.table = random_table()
    activations = [
        SimpleNamespace(
            fixed=rng.choice([None, None, None, QuantParams((0.1,), -7)]),
            qscheme=rng.choice(list(QScheme)),
            ranges=tuple(rng.sample(list(observer.rows), rng.choice([0, 1, 1, 1, 2, 5]))),
            headroom=rng.choice([1, 1, 2]),
            tie=None,
        )
        for _ in range(400)
    ]
    expected = observer.calculate_qparams(activations)
    observer.move_to(gpu)
    qparams, table, blanks = open_call(observer, activations)
    assert table is not None
    assert_equal(qparams, expected)
    assert blanks.tolist() == [[math.inf, -math.inf]] * 700


@pytest.mark.parametrize("is_frozen", [False, True])
def test_ranges_move_as_the_plain_windows_move_them(gpu, is_frozen):
    table, windows, batch, observer = (
        random_table(),
        random_table(),
        random_table()[:, :2],
        Observer(),
    )
    table[::3, 2] *= 20
    windows[:, 2] = (table[:, 2] + torch.randint(1, 4, (len(table),))) * (windows[:, 2] > 5)
    windows[::2, :2] = table[::2, :2] * torch.rand(len(table[::2]), 2)
    batch[::4] = windows[::4, :2]
    batch[20, 0], batch[21, 1], batch[30] = math.nan, math.inf, math.nan
    usable = batch.isfinite().all(1, keepdim=True) & ((table[:, 2:] == 0) | (not is_frozen))
    new_table, new_windows = advance(table, windows, batch)
    observer.add(map(str, range(len(table))))
    observer.table, observer.windows = table.to(gpu, copy=True), windows.to(gpu, copy=True)
    observer.is_frozen = is_frozen
    observer.update({str(i): row for i, row in enumerate(batch.split(1)) if i != 30})
    assert_equal(observer.table, new_table.where(usable, table))
    assert_equal(observer.windows, new_windows.where(usable, windows))
    assert not observer.table.cpu().equal(table)


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize(
    ("dtype", "held", "channels"),
    [(torch.int8, torch.int32, 78), (torch.int16, torch.int64, 78), (torch.int8, torch.float64, 1)],
)
def test_rescaling(gpu, rounding, dtype, held, channels):
    octaves = torch.arange(channels).double() // 2 - (33 if channels > 1 else 3)
    multipliers = 2 ** (octaves + torch.rand(channels) * (torch.arange(channels) % 2))  # some tie
    sizes, limits = (2**-octaves * 2 ** (8 * dtype.itemsize)).clamp(max=2**23), torch.iinfo(dtype)
    bias, sums = (
        (torch.rand(*rows, channels) - 0.5).mul(sizes).long() for rows in ([], [3000 // channels])
    )
    rescale = Rescaling.make(rounding, multipliers, bias, -3, (limits.min + 9, limits.max), dtype)
    assert_equal(rescale(sums.to(gpu, held)), rescale.reference(sums))


@pytest.mark.parametrize("q", [QuantParams((0.1,), -7), QuantParams((0.003,), bits=16)])
def test_into_integers_and_back_in_any_layout(gpu, q, monkeypatch):
    monkeypatch.setattr("qat.kernels.integer.on_cpu", lambda _: False)
    ties = (torch.arange(-300, 300) + 0.5) * q.scale
    x = torch.stack([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), ties * 1e30]).to(gpu)
    for view in x, x.T, x[:, ::2], x[:1].expand(3, -1):
        integers = integers_of(view, q)
        assert_equal(integers, q.quantize(view.cpu()))
        assert_equal(
            reals_of(integers[1:], q.scale, q.zero_point), q.dequantize(integers[1:].cpu())
        )
    x[2, 5] = math.nan
    assert integers_of(x, q) is None


@pytest.mark.parametrize(
    ("shape", "weights", "geometry"),
    [
        ((70, 50), (67, 50), ()),
        ((2, 3, 9, 8), (5, 3, 3, 2), ((2, 1), (2, 1), (1, 3), 1)),
        ((1, 6, 5, 5), (4, 3, 3, 3), ((1, 1), (1, 1), (1, 1), 2)),
        ((2, 17, 6, 7), (34, 1, 3, 2), ((1, 2), (1, 2), (2, 1), 17)),
        *on_a_gpu(
            ((1000, 2048), (1000, 2048), ()),
            ((16, 128, 28, 28), (256, 128, 3, 3), ((1, 1), (2, 2), (1, 1), 1)),
            ((16, 96, 28, 28), (96, 1, 3, 3), ((1, 1), (1, 1), (1, 1), 96)),
        ),
    ],
)
@pytest.mark.parametrize(("dtype", "zero_point"), [(torch.int8, -77), (torch.int16, 0)])
def test_products(gpu, shape, weights, geometry, dtype, zero_point):
    x = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)
    products = Products(torch.randint(-127, 128, weights, dtype=torch.int8), zero_point, geometry)
    expected = products.reference(x)
    assert_equal(products(x.to(gpu)).double(), expected)
    products._kernel.has_int8 = False  # as on an older card
    assert_equal(products(x.to(gpu)).double(), expected)


@pytest.mark.parametrize("depth", [600, *on_a_gpu(2**16, 2**16 + 1)])
def test_products_stay_exact_at_the_worst_inputs(gpu, depth):
    weights = torch.tensor([[127], [-127]], dtype=torch.int8).expand(2, depth)
    for dtype, value, zero in (
        (torch.int8, 127, -128),
        (torch.int8, -128, 127),
        (torch.int16, -32768, 0),
    ):
        found = Products(weights, zero)(torch.full((1, depth), value, dtype=dtype, device=gpu))
        assert found.tolist() == [[(value - zero) * sign * depth for sign in (127, -127)]]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("units", "target"),
    [(9, "reference"), (20, "micro"), *on_a_gpu((1, "xnnpack"), (600, "reference"))],
)
def test_integer_steps_agree_with_the_executor(gpu, kind, units, target, monkeypatch):
    layer, x = getattr(torch.nn, kind)(5, units), 3 * torch.randn(3, 2, 5)
    for parameter in layer.parameters():
        parameter.data = 2 * parameter.data.sign() if units > 67 else 8 * parameter.data
    x = x.to(gpu)
    calibrated(layer.to(gpu), x, config=qat.Config(target=target))
    with torch.no_grad():
        fast = layer(x)
        monkeypatch.setattr(exact, "serves", lambda _: False)
        assert_equal(fast, copy.deepcopy(layer)(x))


@pytest.mark.parametrize(
    ("card", "cause"), [((6, 1), "compute capability is 6.1"), ((8, 0), "no C compiler")]
)
def test_where_triton_cannot_run_it_warns_once(card, cause, monkeypatch):
    pytest.importorskip("triton")

    def fail(_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "device", fail)
    device = torch.device("cuda", 100 + card[0])
    with pytest.warns(QatWarning, match=f"Triton cannot run on {device}.*{cause}"):
        assert not fast_paths._triton_runs(device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not fast_paths._triton_runs(device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["CNN", "LSTM"])
def test_a_training_step_replays_as_a_cuda_graph(kind):
    model, x = (small_cnn(), images()) if kind == "CNN" else (torch.nn.LSTM(8, 16), images()[0])
    x = x.cuda()
    models = [qat.prepare(each.cuda()) for each in (model, copy.deepcopy(model))]
    eager, captured = (training_step(m, lambda m: m(x)[0].square().mean()) for m in models)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        replay = as_cuda_graph(captured)
        for _ in range(3):  # as many as it has run before capturing
            eager()
        for factor in 4, 0.1, 0.5:
            x.mul_(factor)
            eager(), replay()
    assert_equal(*(each.state_dict() for each in models))
