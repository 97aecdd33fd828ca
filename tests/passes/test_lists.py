import pytest

import graphopt
from tests.helpers import operators, parse
from tests.passes.cases import check, table

ABC = "(float[N,2] a, float[N,2] b, float[N,2] c)"
AT = "<int64 m1 = {-1}, int64 m2 = {-2}, int64 p0 = {0}, int64 p1 = {1}, int64 p3 = {3}>"


@table(
    {
        "appends become one Concat": (
            f"""{ABC} => (float[?,?] y) {{ s0 = SequenceEmpty() s1 = SequenceInsert(s0, a)
            s2 = SequenceInsert(s1, b) s3 = SequenceInsert(s2, c)
            y = ConcatFromSequence<axis = 1>(s3) }}""",
            "Concat",
        ),
        "a negative position inserts before": (
            f"""{ABC} => (float[?,?] y) {AT} {{ s = SequenceConstruct(a, b)
            t = SequenceInsert(s, c, m1)
            u = SequenceInsert(t, a, p3) y = ConcatFromSequence<axis = 0>(u) }}""",
            "Concat",
        ),
        "erasing shifts the rest": (
            f"""{ABC} => (float[?,?] y, int64 n) {AT} {{ s = SequenceConstruct(a, b, c, a)
            t = SequenceErase(s, p0) u = SequenceErase(t) v = SequenceAt(u, m2) y = Neg(v)
            n = SequenceLength(u) }}""",
            "Neg",
        ),
        "a stack counts a negative axis in the result": (
            f"""{ABC} => (float[?,?,?] y) {{ s = SequenceConstruct(a, b)
            y = ConcatFromSequence<axis = -2, new_axis = 1>(s) }}""",
            "Unsqueeze Unsqueeze Concat",
            11,
        ),
        "a list stays for its other users": (
            f"""{ABC} => (float[?,?] y, seq(float[?,?]) s) {{ s = SequenceConstruct(a, b)
            t = SequenceInsert(s, c) y = ConcatFromSequence<axis = 0>(t) }}""",
            "SequenceConstruct Concat",
        ),
        "an emptied list keeps its type": (
            "(int32[2] a) => (seq(int32[?]) t) { s = SequenceConstruct(a) t = SequenceErase(s) }",
            "SequenceEmpty",
        ),
        "a list that is not known is left alone": (
            """(float[N,2] a) => (float[?,?] y) { s = SplitToSequence(a) t = SequenceInsert(s, a)
            y = ConcatFromSequence<axis = 0>(t) }""",
            "SplitToSequence SequenceInsert ConcatFromSequence",
        ),
        "a scalar split is a size, not a count": (
            f"""(float[N,7] a) => (float[?,?] y) {AT} {{ s = SplitToSequence<axis = 1>(a, p3)
            y = SequenceAt(s, m1) }}""",
            "Split",
        ),
        "pieces lose their axis without keepdims": (
            f"""(float[N,2] a) => (float[?] y) {AT} {{
            s = SplitToSequence<axis = 1, keepdims = 0>(a)
            y = SequenceAt(s, p1) }}""",
            "Split Squeeze",
        ),
        "splitting and joining cancel": (
            f"""(float[N,7] a) => (float[?,?] y) {AT} {{ s = SplitToSequence<axis = 1>(a, p3)
            t = ConcatFromSequence<axis = -1>(s) y = Neg(t) }}""",
            "Neg",
        ),
        "a map over two lists and a tensor": (
            f"""{ABC} => (float[?,?] y) {{ s = SequenceConstruct(a, b) t = SequenceConstruct(c, a)
            u = SequenceMap(s, t, c) <body = f (float[?,?] p, float[?,?] q, float[?,?] r)
            => (float[?,?] z) {{
            d = Sub(p, q) z = Mul(d, r) }}>
            y = ConcatFromSequence<axis = 0>(u) }}""",
            "Sub Sub Mul Mul Concat",
        ),
        "lists resolve inside a branch": (
            """(float[N] a, bool f) => (float[?] y) { y = If(f) <
            then_branch = t () => (float[?] p) { s = SequenceConstruct(a, a)
            p = ConcatFromSequence<axis = 0>(s) },
            else_branch = e () => (float[?] q) { q = Neg(a) }> }""",
            "If Concat Neg",
        ),
        "Concats flatten on one axis only": (
            """(float[2,2] a, float[2,4] b) => (float[?,?] y, float[?,?] z) {
            i = Concat<axis = 1>(a, a)
            y = Concat<axis = -1>(i, b, i) j = Concat<axis = 0>(b, b) z = Concat<axis = 1>(j, j)
            k = Neg(j) }""",
            "Concat Concat Concat",
        ),
        "an operand drops if it is empty along the axis": (
            """(float[N,3] x, float[0,2] p, float[0,3] q) => (float[?,?] y, float[?,?] z) {
            t = Concat<axis = 0>(q, x) y = Neg(t) z = Concat<axis = 1>(p, q) }""",
            "Neg Concat",
        ),
        "pieces in another order do not cancel": (
            """(float[N,4] x) => (float[?,?] y) { a, b = Split<axis = 1, num_outputs = 2>(x)
            y = Concat<axis = 1>(b, a) }""",
            "Split Concat",
        ),
        "Split undoes Concat at the seams": (
            f"""{ABC} => (float[?,?] y) {{ t = Concat<axis = 1>(a, b)
            p, q = Split<axis = 1, num_outputs = 2>(t) y = Sub(q, p) }}""",
            "Sub",
        ),
    }
)
def test_lists_and_concats(case):
    check(case)


@pytest.mark.parametrize("position", [2, -3])
def test_a_position_out_of_range_is_left_for_the_runtime_to_report(position):
    model = parse(f"""(float[2] a) => (float[2] y) <int64 i = {{{position}}}> {{
        s = SequenceConstruct(a, a) y = SequenceAt(s, i) }}""")
    assert "SequenceAt" in operators(graphopt.optimize(model, verify=False).model)
