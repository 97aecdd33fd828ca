"""Attention, rotary embeddings and onnxruntime's norms in the CPU's kernels."""

from functools import cache

import numpy as np
import onnxruntime as ort
import pytest

from benchmarks.planning import kernel_sizes, planned_kernels, taken
from graphopt.cpu.targets import targets
from graphopt.fusion.schedule.domain import Binding, Domain
from graphopt.io.importing import import_model
from graphopt.io.reading import Source
from graphopt.io.runtime import CPU, RuntimeFailure, Session, open_session
from graphopt.ir.model import Device
from graphopt.library.launchers import CpuLauncher
from graphopt.optimization import Optimization, Options
from tests.fuzz.batches import Batch, runnable_instruction_sets
from tests.helpers import assert_same, run
from tests.kernels.attention_cases import REFUSED, SIZES, TAKEN, model_of

ATTENTION = [name for name, case in TAKEN.items() if len(case.sizes) == len(SIZES)]
CROSS = "heads of odd sizes, and fewer queries than keys"
BOOLS = "a mask of bools, and no past beside the causal one"
ROOMY = "a window in a cache with room to spare"


class Built:
    """All the cases in one library for each instruction set."""

    def __init__(self, folder):
        self._batch = Batch(folder)
        self.models = {name: self._batch.optimize(case) for name, case in TAKEN.items()}
        self.library = cache(self._library)

    def _library(self, isa):
        return self._batch.library(isa).rename(self._batch.folder / f"{isa}.so")

    def session(self, name, isa=None, threads=2):
        library = self.library(isa or runnable_instruction_sets()[-1])
        return Session(self.models[name].SerializeToString(), library, threads=threads)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("attention"))


def assert_close(got, want):
    """In float16, onnxruntime rounds between its steps too."""
    assert_same(got, want, 1e-2 if want[0].dtype == np.float16 else None)


def test_each_form_is_right_on_each_target_and_without_the_library(built, subtests):
    for name, case in TAKEN.items():
        with subtests.test(name):
            left = {node.op_type for node in built.models[name].graph.node}
            (kernel,) = left - {"Shape", "Gather", "Cast", "Mul", "Concat", "Reshape", "Identity"}
            assert kernel.startswith("Cpu")
            original = Session(case.model.SerializeToString())
            sessions = [built.session(name, isa) for isa in runnable_instruction_sets()]
            sessions.append(Session(built.models[name].SerializeToString()))
            for sizes in case.sizes:
                feeds = case.feed(*sizes)
                want = original.run(feeds)
                for session in sessions:
                    assert_close(session.run(feeds), want)


def test_the_number_of_threads_changes_no_bit(built):
    for name in ATTENTION:
        sessions = [built.session(name, threads=threads) for threads in (1, 2, 5)]
        for sizes in ((1, 1, 1100), (1, 100, 200)):
            first, *others = (session.run(TAKEN[name].feed(*sizes)) for session in sessions)
            for other in others:
                assert_same(other, first, 0)


@pytest.mark.parametrize("sizes", [(0, 3, 2), (1, 0, 2), (1, 1, -1), (2, 30, -30)])
def test_no_queries_give_nothing_and_no_keys_give_zeros(sizes, built):
    batch, new, past = sizes
    feeds = TAKEN[CROSS].feed(*sizes)
    assert_same(built.session(CROSS).run(feeds), run(TAKEN[CROSS].model, feeds), 0)
    # onnxruntime's standard Attention refuses these.
    (result,) = built.session(BOOLS).run(TAKEN[BOOLS].feed(batch, new, past))
    assert result.shape == (batch, 4, new, 40)
    assert not result.any()


@pytest.mark.parametrize("name", [CROSS, BOOLS, "spelled out, with zeros for NaN"])
@pytest.mark.parametrize("sizes", [(2, 3, 70), (1, 30, 0)])
def test_a_nan_in_a_query_shows_where_it_did(name, sizes, built):
    feeds = TAKEN[name].feed(*sizes)
    feeds["q"].flat[::97] = np.nan
    assert_same(built.session(name).run(feeds), run(TAKEN[name].model, feeds))


@pytest.mark.parametrize("name", ["a mask that selects", "spelled out, with zeros for NaN"])
@pytest.mark.parametrize("mark", [np.nan, np.inf, -1e33])
@pytest.mark.parametrize("sizes", [(2, 3, 70), (2, 60, 40)])
def test_a_mark_in_a_hidden_key_does_what_it_did(name, mark, sizes, built):
    """A Where hides it. A NaN comes through a mask that is added, and then gives zeros."""
    feeds = TAKEN[name].feed(*sizes)
    feeds["k"][0, :, -1, 5] = mark
    for mask, hidden in (("kept", False), ("endless", -np.inf)):
        if mask in feeds:
            feeds[mask][..., -40:] = hidden
    want = run(TAKEN[name].model, feeds)
    assert np.isfinite(want[0]).all()
    assert_same(built.session(name).run(feeds), want)
    assert_same(run(built.models[name], feeds), want)


@pytest.mark.parametrize("sizes", [(2, 1, 300), (1, 20, 30), (2, 20, 0)])
def test_a_cache_in_its_own_buffer_is_touched_only_at_its_tokens(sizes, built):
    library = built.library(runnable_instruction_sets()[-1])
    model, feeds = built.models[ROOMY].SerializeToString(), TAKEN[ROOMY].feed(*sizes)
    want = run(TAKEN[ROOMY].model, feeds)
    for sample, last in enumerate(feeds["lasts"]):
        for buffer in (feeds["pk"], feeds["pv"], *want[1:]):
            buffer[sample, :, max(last + 1, sizes[1]) :] = np.nan
    session = open_session(model, ort.SessionOptions(), [library], (CPU, {}))
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("k2", values["pk"])
    binding.bind_ortvalue_output("v2", values["pv"])
    session.run_with_iobinding(binding)
    assert_same([binding.get_outputs()[0].numpy(), feeds["pk"], feeds["pv"]], want)


@pytest.mark.parametrize(
    ("name", "input", "number"),
    [(ROOMY, "lasts", 500), (ROOMY, "lasts", -1), ("rotary by position", "ids", 1400)],
)
def test_a_position_out_of_range_is_an_error(name, input, number, built):
    feeds = TAKEN[name].feed(2, 1, 70)
    feeds[input].flat[-1] = number
    with pytest.raises(RuntimeFailure, match="out of range"):
        built.session(name).run(feeds)


def test_a_cache_may_have_room_beyond_the_rotary_tables(built):
    feeds = TAKEN[ROOMY].feed(2, 1, 70)
    feeds |= {name: feeds[name][:71] for name in ("cos", "sin")}
    assert_same(built.session(ROOMY).run(feeds), run(TAKEN[ROOMY].model, feeds))


def test_decoding_rests_on_rfactors_replay(tmp_path, monkeypatch):
    """The shares of the keys are joined by the consumer that the replay derives."""
    replay = Domain._replayed_on

    def forgetful(domain, root):
        """It loses the batch, so that all samples' shares land in one place."""
        return replay(domain, root[1:] if domain.bound_to(Binding.TILE) else root)

    monkeypatch.setattr(Domain, "_replayed_on", forgetful)
    batch, case = Batch(tmp_path), TAKEN[CROSS]
    model = batch.optimize(case).SerializeToString()
    session = Session(model, batch.library(runnable_instruction_sets()[-1]))
    prompt, step = case.feed(2, 40, 300), case.feed(2, 1, 300)
    assert_close(session.run(prompt), run(case.model, prompt))
    assert not np.allclose(session.run(step)[0], run(case.model, step)[0], atol=1e-2)


def test_the_sizes_reach_each_variant():
    (kernel,) = planned_kernels(TAKEN[CROSS].model)
    (choice,) = CpuLauncher(kernel, targets()[-1].lineage[-1]).choices(kernel.usual, usual=True)
    dims = ({"B": batch, "N": new, "T": new + past} for batch, new, past in SIZES)
    reached = {launch.name for each in dims for launch in taken(choice, kernel_sizes(kernel, each))}
    assert {"attention", "attention split by keys"} <= reached


def two_windowed_layers():
    """Capped, so the attention pass leaves them. The first one's fusion makes the mask for both."""
    layer = """kt{0} = Transpose<perm = [0, 1, 3, 2]>({1}) s{0} = MatMul({1}, kt{0})
        c{0} = Tanh(s{0}) m{0} = Add(c{0}, mask) p{0} = Softmax(m{0}) {2} = MatMul(p{0}, {1})"""
    return f"""zero = Constant<value_float = 0.0>() low = Constant<value_float = -1e30>()
        start = Constant<value_int = 0>() step = Constant<value_int = 1>()
        last = Constant<value_ints = [1]>() size = Shape<start = 2, end = 3>(x) n = Squeeze(size)
        columns = Range(start, n, step) rows = Unsqueeze(columns, last)
        width = Constant<value_int = 5>() gap = Sub(rows, columns) far = Abs(gap)
        near = Less(far, width) mask = Where(near, zero, low)
        {layer.format(1, "x", "h")} {layer.format(2, "h", "out")}"""


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "under an If"])
def test_layers_that_share_a_computed_mask_each_become_a_nest(nested):
    layers = two_windowed_layers()
    body = f"{layers} y = Identity(out)"
    if nested:
        body = f"""y = If<then_branch = a () => (float[B,2,N,32] out) {{ {layers} }},
            else_branch = b () => (float[B,2,N,32] other) {{ other = Neg(x) }}>(cached)"""
    model = model_of("x[B,2,N,32] bool:cached", "y[B,2,N,32]", body)
    kernels = [each for each in planned_kernels(model, fuse="always") if each.device is Device.CPU]
    assert [kernel.operators.count("MatMul") for kernel in kernels] == [2, 2]
    assert any("Less" in kernel.operators for kernel in kernels)


@pytest.mark.parametrize(("reason", "case"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_any_other_form_is_left_to_onnxruntime(reason, case):
    source = Source(case.model)
    planned = Optimization(source, import_model(source), Options())
    planned.plan()
    assert not planned.kernels
    assert any(reason in each for each in planned.refusals.values())
