"""The recipes of docs/serving.md, against the packages themselves.

pip install -e '.[recipes]' && pytest tests/serving/test_recipes.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import graphopt
from benchmarks.language_models import DEPTH, VOCABULARY, Size, decoder

TEXTS = ["A cat sat on the mat.", "Compilers turn graphs into loops, and loops into instructions."]
MINILM_FILES = "config.json special_tokens_map.json tokenizer.json tokenizer_config.json".split()


def optimised(source, target):
    graphopt.optimize(source, target="cpu").save(target)
    return target


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    """The original's folder, and the optimised one."""
    source = tmp_path_factory.mktemp("minilm")
    for name in ("onnx/model.onnx", *MINILM_FILES):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), source)
    return source, optimised(source, tmp_path_factory.mktemp("out") / "minilm")


@pytest.fixture(scope="module")
def fastembed():
    return pytest.importorskip("fastembed")


@pytest.fixture(scope="module")
def optimum():
    return pytest.importorskip("optimum.onnxruntime")


@pytest.mark.hub
def test_fastembed(fastembed, minilm):
    def embedder():
        name = "sentence-transformers/all-MiniLM-L6-v2"
        return fastembed.TextEmbedding(name, specific_model_path=str(minilm[0]))

    with graphopt.enable(minilm[1]):
        fast = embedder()
    use = graphopt.kernels_in_use(fast.model.model)
    assert (use.plan, use.left_out) == ("cpu", 0)
    np.testing.assert_allclose(list(fast.embed(TEXTS)), list(embedder().embed(TEXTS)), atol=1e-5)


@pytest.mark.hub
def test_optimum(optimum, minilm):
    with graphopt.enable():
        plain, fast = map(optimum.ORTModelForFeatureExtraction.from_pretrained, minilm)
    assert graphopt.kernels_in_use(fast.session).plan == "cpu"
    ids = np.arange(1000, 1024).reshape(2, 12)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    states = (model(**feeds).last_hidden_state for model in (fast, plain))
    np.testing.assert_allclose(*states, atol=1e-4)


def test_rapidocr(tmp_path):
    rapidocr, pillow = map(pytest.importorskip, ("rapidocr", "PIL.ImageDraw"))
    page = pillow.Image.new("RGB", (960, 200), "white")
    pillow.Draw(page).text((20, 20), "\n".join(TEXTS), "black", font_size=28, spacing=24)
    with graphopt.enable(optimised(Path(rapidocr.__file__).with_name("models"), tmp_path / "ocr")):
        fast = rapidocr.RapidOCR()
        texts = fast(page).txts
    assert len(texts) == len(TEXTS) and texts == rapidocr.RapidOCR()(page).txts
    for step in (fast.text_det, fast.text_rec):
        assert graphopt.kernels_in_use(step.session.session).plan == "cpu"


def genai_folder(folder):
    """A decoder with random weights, under the names that onnxruntime-genai looks for."""
    size = Size(layers=1, heads=2, key_heads=1, hidden=192)
    model = decoder(size, "float32", cached=True)
    graph, head = model.graph, np.random.default_rng(0).standard_normal((size.width, VOCABULARY))
    graph.initializer.append(numpy_helper.from_array(np.float32(head), "head"))
    graph.node.append(onnx.helper.make_node("MatMul", ["states", "head"], ["logits"]))
    graph.output[0].name, graph.output[0].type.tensor_type.shape.dim[2].dim_value = (
        "logits",
        VOCABULARY,
    )
    names = {
        f"{when}.{number}": f"{when}.0.{what}"
        for when in ("past", "present")
        for number, what in enumerate(("key", "value"))
    }
    for node in graph.node:
        node.input[:], node.output[:] = (
            [names.get(n, n) for n in x] for x in (node.input, node.output)
        )
    for end in (*graph.input, *graph.output):
        end.name = names.get(end.name, end.name)
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    caches = {
        when: {f"{when}_{w}_names": f"{when}.%d.{w}" for w in ("key", "value")}
        for when in ("past", "present")
    }
    settings = {
        "filename": "model.onnx",
        "head_size": DEPTH,
        "hidden_size": size.width,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_heads,
        "num_hidden_layers": size.layers,
        "inputs": {"input_ids": "ids", "attention_mask": "mask", **caches["past"]},
        "outputs": {"logits": "logits", **caches["present"]},
    }
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = {
        "model": {"type": "llama", "context_length": 64, "decoder": settings, **tokens},
        "search": {"max_length": 24},
    }
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def test_a_genai_folder_names_its_library_and_keeps_another(tmp_path):
    source = genai_folder(tmp_path / "in")
    config = json.loads((source / "genai_config.json").read_text())
    config["model"]["vision"] = {"session_options": {"custom_ops_library": "theirs.so"}}
    (source / "genai_config.json").write_text(json.dumps(config))
    graphopt.optimize(source, target="cpu", skip="fuse-products", verify=False).save(
        tmp_path / "out"
    )
    config["model"]["decoder"]["session_options"] = {"custom_ops_library": "graphopt.so"}
    assert json.loads((tmp_path / "out" / "genai_config.json").read_text()) == config


def test_genai(tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")

    def generated(folder):
        model = genai.Model(str(folder))
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens([5, 17, 300, 42])
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0))

    source = genai_folder(tmp_path / "in")
    want, folder = generated(source), optimised(source, tmp_path / "out")
    assert generated(folder) == want and len(set(want)) > 8
    assert str(folder / "graphopt.so") in Path("/proc/self/maps").read_text()
