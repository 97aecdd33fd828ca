"""Tables of small models, each with the operators that should be left of it."""

from collections import Counter

import pytest

from tests.helpers import operators, parse, simplify


def table(cases):
    """Each case is (text, operators left) or (text, operators left, opset), by name."""
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def check(case, *feeds, tolerance=0):
    """Results must be the same to the bit, unless a tolerance is given."""
    text, left, *opset = case
    result = simplify(parse(text, *opset), *feeds, tolerance=tolerance)
    assert operators(result) == Counter(left.split())
    return result
