import os

import pytest
from hypothesis import settings

import graphopt
from graphopt.cpu import targets
from graphopt.io.runtime import has_gpu
from graphopt.platforms import host
from tests.arm import emulate_arm
from tests.fuzz.batches import runnable_targets
from tests.instructions.modelled import EXTENSIONS, use_models_of

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--arm", action="store_true", help="run the CPU's kernels under qemu-aarch64")
    parser.addoption("--modelled", choices=EXTENSIONS, help="as if this CPU had that extension")


def pytest_configure(config):
    """The tests have a build cache of their own, which lasts from run to run."""
    os.environ.setdefault("GRAPHOPT_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU, or no CUDA provider")
    if item.config.getoption("--arm") and "emulator" in item.name:
        pytest.skip("--arm runs the CPU's kernels")


@pytest.fixture(autouse=True, scope="session")
def _on_arm_if_asked(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--arm"):
            emulate_arm(patch, tmp_path_factory.mktemp("arm"))
        yield


@pytest.fixture(autouse=True, scope="module")
def _only_the_targets_that_run_here(request, tmp_path_factory):
    """Compiling the others is a third of a build. A module marked `every_target` has them all."""
    with pytest.MonkeyPatch.context() as patch:
        if name := request.config.getoption("--modelled"):
            use_models_of(name, patch, tmp_path_factory.mktemp("models"))
        elif not request.node.get_closest_marker("every_target"):
            patch.setitem(targets._BY_MACHINE, host().machine, tuple(runnable_targets()))
        yield


@pytest.fixture
def compiled(tmp_path, request):
    """Optimises a model, with every fusion that is possible, and returns where it was saved."""
    arch = () if request.node.get_closest_marker("gpu") else "sm_80"  # () is the GPU's own

    def compile(model, **options):
        options = {"fuse": "always", "verify": False, "arch": arch, **options}
        path = tmp_path / "model.onnx"
        graphopt.optimize(model, **options).save(path)
        return path

    return compile
