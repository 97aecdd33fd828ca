"""What onnxruntime's real CUDA provider launches and copies, with the library and without."""

import numpy as np
import onnx
import pytest

import graphopt
from benchmarks.image_models import images, mobilenet, resnet
from benchmarks.language_models import Size, decoder, encoder, step, tokens
from graphopt.io.runtime import CPU
from tests.dry_run import HEADERS, dry_run

pytestmark = [
    pytest.mark.index,
    pytest.mark.skipif(not (HEADERS / "cuda_runtime_api.h").exists(), reason="no CUDA headers"),
]
SIZE = Size(layers=2, heads=4, key_heads=2, hidden=64)
PIXELS = images(1, "float32", 16)
# A model and its feeds; its launches in all, and graphopt's among them.
MODELS = {
    "resnet": (lambda: resnet("float32", stages=1, size=16), PIXELS, 24, {"pointwise": 10}),
    "mobilenet": (
        lambda: mobilenet("float32", stages=1, size=16),
        PIXELS,
        18,
        {"pointwise": 5, "stencil": 3},
    ),
    "encoder": (
        lambda: encoder(SIZE, "float16"),
        tokens(2, 21),
        24,
        {"persistent_normalisation": 6, "pointwise": 6},
    ),
    "decoder": (
        lambda: decoder(SIZE, "float32", cached=True),
        step(SIZE, "float32", 1, 30),
        22,
        {"persistent_normalisation": 5, "pointwise": 6, "attention": 2},
    ),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A function from a model's name to the original, and the result under the default options."""
    folder = tmp_path_factory.mktemp("models")

    def files(name):
        original, optimised = folder / f"{name}.onnx", folder / f"{name}.opt.onnx"
        if not optimised.exists():
            onnx.save(MODELS[name][0](), original)
            architectures = ("sm_75", "sm_80", "sm_90") if name == "mobilenet" else "sm_80"
            graphopt.optimize(original, verify=False, arch=architectures).save(optimised)
        return original, optimised

    return files


@pytest.mark.parametrize("name", MODELS)
def test_launches_fall_and_no_copy_is_added(name, files):
    (original, optimised), (_, feeds, launches, kernels) = files(name), MODELS[name]
    (stock,), _ = dry_run(original, [feeds], with_library=False)
    (fused,), _ = dry_run(optimised, [feeds])
    assert (fused.error, fused.launches, dict(fused.kernels)) == ("", launches, kernels)
    assert fused.launches < stock.launches and fused.copies <= stock.copies


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_without_the_library_a_network_launches_what_it_did(name, files):
    stock, inlined = (dry_run(path, [PIXELS], with_library=False)[0] for path in files(name))
    assert inlined == stock


def test_a_prompt_goes_through_onnxruntimes_products(files):
    feeds = [step(SIZE, "float32", 1, 0, 400), step(SIZE, "float32", 1, 400)]
    (prompt, token), _ = dry_run(files("decoder")[1], feeds)
    products = [run.launches - run.kernels.total() for run in (prompt, token)]
    assert (prompt.error, products[0] - products[1]) == ("", 2 * SIZE.layers)
    assert token.kernels["attention_split_by_keys"] == SIZE.layers


def test_a_t4_runs_the_kernels(files):
    (run,), log = dry_run(files("mobilenet")[1], [PIXELS], architecture=75)
    assert run.kernels == MODELS["mobilenet"][3] and "graphopt" not in log


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [({"architecture": 70}, "a GPU is older"), ({"driver": 11080}, "the NVIDIA driver is older")],
)
def test_a_gpu_that_cannot_be_served_runs_the_functions_after_one_warning(gpu, cause, files):
    original, optimised = files("mobilenet")
    runs, log = dry_run(optimised, [PIXELS], **gpu)
    assert runs == dry_run(original, [PIXELS], with_library=False, **gpu)[0]
    (warning,) = (line for line in log.splitlines() if "graphopt" in line)
    assert "[W:onnxruntime" in warning and cause in warning


def test_a_cpu_session_beside_a_gpu_runs_and_is_told_how_to_be_quicker(files):
    (run,), log = dry_run(files("mobilenet")[1], [PIXELS], provider=CPU)
    assert (run.error, run.launches, log.count("graphopt.cpu_only")) == ("", 0, 1)


def test_scratch_memory_is_given_back_when_the_device_runs_out(files):
    limit = 100 << 20
    too_long, long = (int(np.sqrt(share * limit / 4 / SIZE.heads)) for share in (0.55, 0.2))
    feeds = [step(SIZE, "float32", 1, 0, length) for length in (too_long, too_long, long)]
    arena = {"gpu_mem_limit": limit, "arena_extend_strategy": "kSameAsRequested"}
    runs, _ = dry_run(files("decoder")[1], feeds, **arena)
    assert ["GpuMatMul" in run.error for run in runs] == [True, True, False]
    assert not runs[-1].error
