"""Each extension's packing and schedules, with models in the place of its instructions."""

import numpy as np
import pytest
from onnx import numpy_helper

import graphopt
from benchmarks.language_models import Size, decoder, step
from tests.helpers import assert_same, draw, run
from tests.instructions.modelled import BASE, EXTENSIONS, modelled_calls, use_models_of
from tests.kernels.test_products import layer, linear
from tests.kernels.test_quantised import with_byte_rows
from tests.kernels.weighted import saved, served, with_weights
from tests.padding.models import Transformer, feed


def extensions_for(word):
    return [n for n, t in EXTENSIONS.items() if any(i.word.name == word for i in t.instructions)]


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture
def sessions(tmp_path, monkeypatch):
    """A function that gives a model's session with a modelled target, and with its base alone."""

    def sessions(model, name, error=0, **options):
        use_models_of(name, monkeypatch, tmp_path, error)
        path = saved(model, tmp_path, **options)
        modelled = served(path)
        monkeypatch.setenv("GRAPHOPT_MAX_ISA", BASE.name)
        return modelled, served(path), lambda: modelled_calls(path)

    return sessions


@pytest.mark.parametrize("name", [n for n in extensions_for("QUAD") if n != "avx512vnni"])
@pytest.mark.parametrize("form", [(500, 83, 8, 128, True), (192, 48, 4, 64, False)])
def test_bytes_give_the_same_bits_by_every_instruction(name, form, sessions):
    model = with_byte_rows(*form)
    modelled, plain, calls = sessions(model, name)
    for rows in (1, 3, 17, 33, 70):
        feeds, before = draw(model, B=1, N=rows), calls()
        assert_same(modelled.run(feeds), plain.run(feeds), 0)
    assert calls() > before


def test_an_instruction_that_differs_from_its_model_is_tried_once_and_not_used(sessions):
    model = with_byte_rows(256, 48, 8, 128, False)
    modelled, plain, calls = sessions(model, "dotprod", error=1)
    feeds = draw(model, B=1, N=9)
    assert_same(modelled.run(feeds), plain.run(feeds), 0)
    tried = calls()
    modelled.run(feeds)
    assert calls() == tried > 0


@pytest.mark.parametrize("name", extensions_for("BFLOATS"))
def test_bf16_multiplies_rounded_rows(name, sessions):
    model = linear(416, 83)
    modelled, plain, _ = sessions(model, name, precision="bf16")
    x = draw(model, N=70)["x"]
    x[5, 3] = np.nan
    rounded = (x.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
    assert_same(modelled.run({"x": x}), plain.run({"x": rounded}), 1e-5)
    assert_same(modelled.run({"x": x[:3]}), plain.run({"x": x[:3]}), 0)


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_split_products_are_near_float64_and_odd_rows_take_floats(stored, sessions):
    model = linear(416, 83, stored)
    modelled, plain, _ = sessions(model, "amx")
    weight = numpy_helper.to_array(model.graph.initializer[0]).astype(float)
    for rows in (32, 47, 300):
        x = draw(model, N=rows)["x"]
        x[7] = 0
        assert 1e-6 < error(modelled.run({"x": x})[0], x @ weight) < 5e-6
    for odd in (np.inf, np.nan, 3e38, 1e-36):
        x[9], x[9, 40] = 0, odd
        assert_same(modelled.run({"x": x}), plain.run({"x": x}), 0)


def test_whole_numbers_are_not_split(sessions):
    model = linear(64, 64)
    counts = np.random.default_rng(0).integers(0, 3, (64, 64)).astype(np.float32)
    model.graph.initializer[0].raw_data = counts.tobytes()
    x = np.random.default_rng(1).integers(0, 1 << 17, (40, 64)).astype(np.float32)
    assert_same(sessions(model, "amx")[0].run({"x": x}), [x @ counts], 0)


def convolutions():
    return with_weights(
        """(float[1,32,H,W] x) => (float[1,64,?,?] y) {
            a = Conv(x, u) b = Relu(a) c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(b, v)
            d = Relu(c) y = Conv(d, w) }""",
        u=(128, 32, 1, 1), v=(64, 128, 3, 3), w=(64, 64, 1, 1),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("decoder", None),
        ("layer", None),
        ("layer", "bf16"),
        ("padded", None),
        ("padded", "int8"),
        ("images", "bf16"),
    ],
)
def test_whole_models_pass_their_check_on_amx(kind, precision, tmp_path, monkeypatch):
    if kind == "padded":
        model, feeds = Transformer("mean", layers=1).model, feed(40)
    elif kind == "decoder":
        size = Size(layers=1, heads=1, key_heads=1, hidden=64)
        model, feeds = decoder(size, "float32", cached=True), step(size, "float32", 1, 5, 40)
    else:
        model = layer("float32") if kind == "layer" else convolutions()
        feeds = draw(model, B=2, N=37, H=14, W=15)
    use_models_of("amx", monkeypatch, tmp_path)
    result = graphopt.optimize(model, target="cpu", precision=precision, inputs=feeds)
    assert result.stats["verification"]["status"] == "passed"
    path = result.save(tmp_path / "m.onnx")["model"]
    session = served(path)
    for got, want in zip(session.run(feeds), run(model, feeds), strict=True):
        assert error(got, want) < (4e-2 if precision else 2e-5)
    after_trials = modelled_calls(path)
    session.run(feeds)
    assert modelled_calls(path) > after_trials
