"""A graph in the making. Each node is run as it is added, so the graph is valid on its feeds."""

import math
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphopt.io.runtime import RuntimeFailure
from graphopt.ir import dtypes
from graphopt.ir.operators import schema
from tests.fuzz import steps
from tests.fuzz.oracle import is_undefined

INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
FLOATS = ["float16", "bfloat16", "float32", "float64"]
_TYPES = [*FLOATS, *INTEGERS, "bool", *["float32"] * 16, *["float16"] * 4, "int32", "int64"]
_NUMPY = {dtype.name: dtype.numpy for dtype in map(dtypes.from_code, range(1, 17))}
_SPELLED = {"float32": "float", "float64": "double"}
_SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 17, 24, 32, 33, 40, 64, 70]
_LONG_SIZES = [129, 257, 520, 1100, 2053, 4096, 9001, 33000, 70001]
_SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 30.0, -20.0]
_MARKS = [math.nan, math.nan, math.inf, -math.inf, -9999.0, 1e20]  # for no data
_TENSOR_LIMIT = 1 << 12  # elements; a draft with a long axis has more room


class Rejected(Exception):
    """A move does not fit the graph. What it has added so far is still valid."""


def need(condition):
    if not condition:
        raise Rejected


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value, as it is on each of the feeds. Its `dims` are each a tuple of sizes, by feed."""

    name: str
    arrays: list

    @property
    def type(self):
        return self.arrays[0].dtype.name

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    def size(self, axis):
        """That of an axis which is the same on every feed."""
        need(len(set(self.dims[axis])) == 1)
        return self.dims[axis][0]


class Draft(random.Random):
    def begin(self, opset):
        self.opset, self.is_dynamic, self.is_long = opset, self.odds(0.4), self.odds(0.06)
        self.has_specials, self.main_type = self.odds(0.3), self.choice(_TYPES)
        self.names_by_axis = self.odds(0.3)  # as exporters do, whether or not the sizes agree
        self.numbers = np.random.default_rng(self.getrandbits(32))
        self.values = [{} for _ in range(4 if self.is_dynamic else 2)]
        self.nodes, self.lists, self.inputs, self.weights = [], [], [], []
        self.pool = []  # the tensors that later moves may build on
        self._count = 0
        return self

    def odds(self, chance):
        return self.random() < chance

    def maybe(self, value, chance=0.5):
        return value if self.odds(chance) else None

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _record(self, name, arrays):
        for values, array in zip(self.values, arrays, strict=True):
            values[name] = array
        return Tensor(name, arrays)

    def fixed(self, size):
        return (size,) * len(self.values)

    def dim(self, sizes=_SIZES):
        if self.is_dynamic and self.odds(0.45):
            return (self.choice(sizes), *self.choices([0, 0, 1, *sizes], k=len(self.values) - 1))
        return self.fixed(0 if self.odds(0.01) else self.choice(sizes))

    def shape(self, rank):
        dims = []
        for _ in range(rank):
            room = _TENSOR_LIMIT // math.prod(max(*dim, 1) for dim in dims)
            if self.is_long and not dims:
                dims.append(self.dim(_LONG_SIZES))
            else:
                room = max(room * 32, 1) if self.is_long else room
                dims.append(self.dim([size for size in _SIZES if size <= room]))
        self.shuffle(dims)
        return dims

    def array(self, shape, type, within=None):
        """`within` is a range of whole numbers, or of floats."""
        dtype = _NUMPY[type]
        if type in FLOATS:
            numbers = self.numbers.standard_normal(shape) * self.choice([0.5, 1, 1, 4]) + 0.25
            if within:
                numbers = self.numbers.uniform(*within, shape)
            elif self.odds(0.15):
                numbers = np.round(numbers * 2) / 2  # ties, and zeros
            odd = np.array(_SPECIAL)
        else:
            low, high = dtypes.from_numpy(dtype).limits
            first, last = within or (-9, 9)
            numbers = self.numbers.integers(max(low, first), min(high, last) + 1, shape)
            odd = np.array([low, high, high - 1, high // 2 + 1], dtype)
        numbers = np.asarray(numbers).astype(dtype)
        if self.has_specials and not within and self.odds(0.6):
            chosen = self.numbers.random(shape) < self.choice([0.02, 0.3])
            numbers = np.where(chosen, self.numbers.choice(odd, shape).astype(dtype), numbers)
        return numbers

    def constant(self, numbers, type="int64"):
        array = np.asarray(numbers).astype(_NUMPY[type])
        name = self.name("k")
        if self.opset >= 9 and self.odds(0.15):
            value = numpy_helper.from_array(array)
            self.nodes.append(helper.make_node("Constant", [], [name], value=value))
        else:
            self.weights.append(numpy_helper.from_array(array, name))
        return self._record(name, [array] * len(self.values))

    def weight(self, shape, type, within=None):
        return self.constant(self.array(shape, type, within), type)

    def input(self, dims, type, within=None, stretchy=False):
        """A `stretchy` one has a 1 for some dynamic dims on some feeds, under the same dim name."""
        names = []
        for axis, dim in enumerate(dims):
            name = f"axis{axis}" if self.names_by_axis else "n" + "_".join(map(str, dim))
            static = len(set(dim)) == 1 and not (self.is_dynamic and self.odds(0.08))
            names.append(dim[0] if static else self.maybe(name, 0.9))
        arrays = []
        for feed in range(len(self.values)):
            shape = [
                1 if stretchy and not isinstance(name, int) and self.odds(0.15) else dim[feed]
                for dim, name in zip(dims, names, strict=True)
            ]
            arrays.append(self.array(shape, type, within))
        name = self.name("x")
        self.inputs.append(helper.make_tensor_value_info(name, steps.code_of(_NUMPY[type]), names))
        return self._record(name, arrays)

    def marked(self, x, across):
        """An input with a mark at some places, mostly for all the channels `across` that axis."""
        for array in x.arrays if self.odds(0.5) else ():
            shape = list(array.shape)
            shape[across] = 1 if self.odds(0.7) else shape[across]
            places = self.numbers.random(shape) < self.choice([0.01, 0.1, 0.5])
            with np.errstate(over="ignore"):
                np.copyto(array, np.float32(self.choice(_MARKS)), where=places)
        return x

    def leaf(self, dims, type, within=None, stretchy=False):
        """An input, or a weight if the sizes allow it."""
        if all(len(set(dim)) == 1 for dim in dims) and self.odds(0.5):
            return self.weight([dim[0] for dim in dims], type, within)
        return self.input(dims, type, within, stretchy)

    def partner(self, x, type=None, within=None):
        """A tensor that is likely to broadcast against `x`."""
        type = type or x.type
        alike = [y for y in self.pool if y.type == type and _broadcast(x, y)]
        if alike and not within and self.odds(0.4):
            return self.choice(alike)
        dims = [self.fixed(1) if self.odds(0.2) else dim for dim in x.dims]
        if self.odds(0.15):
            dims = [self.dim(_SIZES[:9]) if set(dim) == {1} else dim for dim in [(1,), *x.dims]]
        return self.leaf(dims[self.choice([0, 0, self.randint(0, x.rank)]) :], type, within, True)

    def schema(self, op):
        found = schema(op, "", self.opset)
        need(found is not None and not found.deprecated)
        return found

    def types(self, op, index=0):
        """Those that an operator takes, each as often as it should be drawn."""
        allowed = self.schema(op).inputs[index].types
        return [type for type in _TYPES if f"tensor({_SPELLED.get(type, type)})" in allowed]

    def take(self, op="Identity", ranks=range(7), types=None):
        """An operand for `op`: mostly the latest tensor, so that chains grow."""
        types = types or self.types(op)
        fitting = [x for x in self.pool if x.rank in ranks]
        if fitting and self.odds(0.93):
            x = fitting[-1] if self.odds(0.7) else self.choice(fitting)
            keep = x.type in types and self.odds(0.95)
            return x if keep else self.cast(x, self.choice(types))
        rank = self.choice([r for r in (0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5) if r in ranks])
        type = self.main_type if self.main_type in types and self.odds(0.8) else self.choice(types)
        return self.input(self.shape(rank), type)

    def cast(self, x, type):
        return self.add("Cast", x, to=steps.code_of(_NUMPY[type]))

    def axis(self, rank):
        need(rank)
        return self.spelled(self.randrange(rank), rank)

    def spelled(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.odds(0.4) else axis

    def axes(self, rank, most=3):
        need(rank)
        chosen = self.sample(range(rank), self.randint(1, min(rank, most)))
        return [self.spelled(axis, rank) for axis in chosen]

    def node(self, op, *operands, outputs=1, **arguments):
        """Each argument is an attribute or an operand, whichever the opset makes it."""
        found, attributes, operands = self.schema(op), {}, list(operands)
        places = {formal.name: place for place, formal in enumerate(found.inputs)}
        for key, value in arguments.items():
            if value is None:
                continue
            if key in found.attributes:
                need(not isinstance(value, Tensor) and value != [])
                attributes[key] = value
                continue
            need(key in places)
            if not isinstance(value, Tensor):
                value = self.constant(value, operands[0].type if type(value) is float else "int64")
            operands += [None] * (places[key] + 1 - len(operands))
            operands[places[key]] = value
        while operands and operands[-1] is None:
            operands.pop()
        names = [x.name if x else "" for x in operands]
        return helper.make_node(op, names, [self.name("v") for _ in range(outputs)], **attributes)

    def add(self, op, *operands, **arguments):
        """The node's tensor, or a list of them if it is given a number of `outputs`."""
        node = self.node(op, *operands, **arguments)
        if op in steps.MAKES_A_LIST:
            self.lists.append(node)
            made = [Tensor(name, []) for name in node.output]
        else:
            results = zip(*(self._run(node, values) for values in self.values), strict=True)
            made = list(map(self._record, node.output, map(list, results)))
            need(all(len({array.ndim for array in x.arrays}) == 1 for x in made))
        self.nodes.append(node)
        return made if "outputs" in arguments else made[0]

    def _run(self, node, values):
        operands = [values[name] for name in node.input if name in values]
        with np.errstate(all="ignore"):
            try:
                if node.op_type == "ConcatFromSequence":
                    (maker,) = (each for each in self.lists if node.input[0] in each.output)
                    operands = steps.step(maker, self.lists, values, self.opset)[0]
                need(not is_undefined(node, operands) and not _is_given_up(node, operands))
                results = steps.step(node, self.lists, values, self.opset)
            except RuntimeFailure:
                raise Rejected from None
            need(not is_undefined(node, operands, results[0].dtype))
        limit = _TENSOR_LIMIT * (80 if self.is_long else 4)
        need(all(result.size <= limit and result.ndim < 7 for result in results))
        return results

    def finish(self, outputs):
        """The model and its feeds."""
        infos = [steps.declared(x.name, x.arrays[0]) for x in outputs]
        model = pruned(steps.model_of(self.nodes, self.inputs, infos, self.opset, self.weights))
        return model, [{x.name: each[x.name] for x in model.graph.input} for each in self.values]


def _is_given_up(node, operands):
    """The computed 0 in the target of an empty Reshape, of which docs/limits.md tells."""
    if node.op_type != "Reshape" or node.input[1].startswith("k") or node.attribute:
        return False
    x, target = operands
    copies = any(size == 0 and dim for size, dim in zip(target, x.shape, strict=False))
    return copies and not x.size and -1 not in target


def _broadcast(x, y):
    pairs = zip(x.dims[::-1], y.dims[::-1], strict=False)
    return all(a == b or 1 in (a, b) for p, q in pairs for a, b in zip(p, q, strict=True))


def pruned(model: onnx.ModelProto):
    """Without what no output needs."""
    graph = model.graph
    nodes, live = steps.needed(graph.node, [info.name for info in graph.output])
    inputs, weights = ([x for x in xs if x.name in live] for xs in (graph.input, graph.initializer))
    return steps.model_of(nodes, inputs, graph.output, model.opset_import[0].version, weights)
