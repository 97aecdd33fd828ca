"""How many lanes, threads and blocks the GPU's schedulers take."""

from __future__ import annotations

import math

from graphopt.fusion.decompose.primitives import Index
from graphopt.fusion.plan.nest import Access, Nest
from graphopt.fusion.plan.strides import contiguous_along
from graphopt.fusion.schedule.transposing import widened_loads
from graphopt.gpu.device import Gpu
from graphopt.ir import scalar as sc
from graphopt.ir.operators import known
from graphopt.ir.scalar import Expr

WARP = 32
# The launcher asks the device for these: the bytes of a block, and the blocks of a cluster.
SHARED_LIMIT, CLUSTER_LIMIT = sc.dim("shared_limit"), sc.dim("cluster_limit")
MOST_PEERS = 8  # the largest cluster that every GPU with clusters can run
FIRST_WITH_CLUSTERS = 90
ACCESS_BYTES = 16  # that a thread moves at a time
BLOCK = 256
ROW_THREADS = 512  # which leaves each 128 registers
SHORT_ROWS_BLOCK = 128  # the threads that short rows make up together
KEEPING_TRIPS = 2  # the fewest over a row in shared memory: each thread has its joins to pay for
USUAL_ELEMENTS, KEPT_ELEMENTS = 16, 32  # of a row, per thread: by default, and at most
KEPT_VECTORS = 4  # per thread, of a row whose length is not known ahead
SHORT_RUN = 16
LOADS_AHEAD = 4  # of each stream, that a thread has in flight as it sweeps a long row
SHARE_STEPS = 16
PEER_VECTORS = 2048  # of a row, kept by each block of a cluster unless the row is too long
JOINING_COLUMNS = range(128, 8193)  # of a reader that finishes another nest's reduction
BUSY_BLOCKS = 256  # about two for each multiprocessor
MIN_TILE = 16
BAND, SHORT_BAND = 8, 4  # a thread's results in a stencil
# Attention takes one launch if this few queries share each key, or if it has this few scores.
FEW_QUERIES, FEW_SCORES = 4, 1 << 18
SHARE_KEYS = 128  # for each block, where the queries alone would leave the device idle
LEAST_SHARED, MOST_SHARED = 64 << 10, 227 << 10  # that a block can have, over all devices


def limits(gpu: Gpu) -> dict[Expr, int]:
    """What the launcher will be told, with machine code for this GPU."""
    peers = MOST_PEERS if gpu.architecture >= FIRST_WITH_CLUSTERS else 1
    return {SHARED_LIMIT: gpu.shared_bytes, CLUSTER_LIMIT: peers}


def lanes(nest: Nest, axes: Index) -> int:
    """Lanes per thread: 16 bytes of the narrowest stream, and no more than 32 of the widest."""
    streams = contiguous_along(nest, axes[-1]) if axes else []
    sizes = [access.buffer.dtype.size for access in streams or nest.accesses] or [4]
    return min(ACCESS_BYTES // min(sizes), 2 * ACCESS_BYTES // max(sizes), 8)


def power_of_two(size: Expr, most: int) -> Expr:
    """The least that covers `size`, but no more than `most`."""
    return sc.pow2(sc.minimum(sc.ceil_log2(size), most.bit_length() - 1))


def tiled_bytes(nest: Nest, accesses: list[Access]) -> int:
    """For each point of a tile."""
    return sum(load.dtype.size for load in widened_loads(nest, accesses))


def tile_side(whole: Expr, point_bytes: int) -> int:
    size = whole.static
    wasteful = size is not None and 0 < size % 64 <= 32 and size < 512
    return 32 if wasteful or point_bytes > 8 else 64


def kept_vectors(row_vectors: Expr, width: int, elements: int) -> int:
    """How many vectors of its row each thread holds: about this many elements, if they fit."""
    vectors = row_vectors.static
    if vectors is None:
        return KEPT_VECTORS * elements // USUAL_ELEMENTS

    def waste(count: int) -> tuple[bool, float, int]:
        threads = math.ceil(vectors / count)
        padded = (
            math.ceil(threads / WARP) * WARP if threads > WARP else 1 << (threads - 1).bit_length()
        )
        # Fewer threads to a row mean fewer steps to join them, as long as their loads coalesce.
        return (
            padded > ROW_THREADS,
            round(padded * count / vectors, 1),
            abs(count * width - elements),
        )

    counts = range(1, KEPT_ELEMENTS // width + 1)
    fitting = [count for count in counts if count == 1 or vectors // count >= 8]
    one_warp = [count for count in fitting if waste(count)[1] <= 1.1 and vectors <= count * WARP]
    return min(one_warp if one_warp and elements == USUAL_ELEMENTS else fitting, key=waste)


def keeping_threads(vectors: Expr) -> tuple[Expr, Expr]:
    """The blocks of a cluster and the warps of each, that keep a row in their shared memory."""
    wanted = power_of_two(sc.ceil_div(vectors, PEER_VECTORS), MOST_PEERS)
    peers = sc.named("peer_count", sc.clamp(CLUSTER_LIMIT, 1, wanted))
    # Equal trips of as few warps as cover the row, so that little of the room is padding.
    warp_trips = sc.ceil_div(vectors, peers * (LOADS_AHEAD * WARP))
    trips = sc.maximum(sc.ceil_div(warp_trips, ROW_THREADS // WARP), KEEPING_TRIPS)
    warps = sc.clamp(sc.ceil_div(warp_trips, trips), 1, ROW_THREADS // WARP)
    return peers, sc.named("warps", warps)


def outer_block(nest: Nest) -> int:
    """As many threads as can each leave all their lanes' accumulators in shared memory."""
    states = (known(s.reducer).identity(s.target.symbol.dtype) for s in nest.reductions)
    each = lanes(nest, nest.rows) * sum(part.dtype.size for state in states for part in state)
    return min(BLOCK, LEAST_SHARED >> (each - 1).bit_length())


def shared_layout(sizes: list[Expr]) -> list[Expr]:
    """Where each of these many bytes starts, and the total. NVRTC may read into the padding."""
    starts = [sc.ZERO]
    for size in sizes:
        starts.append(starts[-1] + sc.ceil_div(size, ACCESS_BYTES) * ACCESS_BYTES)
    return starts
