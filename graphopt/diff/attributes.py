"""Changes to attributes. The operators of classical machine learning keep their weights in them."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

import numpy as np

from graphopt.diff import describe
from graphopt.diff.changes import Change, Magnitude
from graphopt.diff.constants import magnitude
from graphopt.diff.outline import NAME, RESULTS, Step
from graphopt.ir.tensor import Tensor

_TRAINED = {
    "ai.onnx.ml::TreeEnsemble*": (
        "base_values* class_* leaf_* membership_values nodes_* target_* tree_roots"
    ),
    "ai.onnx.ml::Linear*": "coefficients intercepts",
    "ai.onnx.ml::SVM*": "coefficients n_supports prob_? rho support_vectors vectors_per_class",
    "ai.onnx.ml::Scaler": "offset scale",
    "ai.onnx.ml::Imputer": "imputed_value_*",
    "ai.onnx.ml::OneHotEncoder": "cats_*",
    "ai.onnx.ml::CategoryMapper": "cats_*",
    "ai.onnx.ml::LabelEncoder": "classes_strings keys_* values_*",
    "ai.onnx.ml::DictVectorizer": "*_vocabulary",
    "TfIdfVectorizer": "ngram_counts ngram_indexes pool_* weights",
}


def attribute_changes(a: Step, b: Step) -> Iterator[Change]:
    if a.attributes == b.attributes and a.defaults is b.defaults:
        return
    # A default that only one opset has is how the other behaves anyway.
    keys = {*a.attributes, *b.attributes, *(a.defaults.keys() & b.defaults.keys())} - {NAME}
    for key in sorted(keys):
        was, now = (s.attributes.get(key) or s.defaults.get(key) or "none" for s in (a, b))
        if was == now:
            continue
        kind, subject = "attributes", f"{key} of {describe.title(b)}"
        if _is_trained(b.kind, key, was, now):
            before, after = describe.contrasted(was, now)
            lines = [f"- {before}", f"+ {after}"]
            yield Change("weights", "changed", subject, b.name, b.inside, lines, _moved(a, b, key))
            continue
        if key == RESULTS:
            kind, subject = "operators", f"outputs of {describe.title(b)}"
            was, now = (word.replace("none", "1") for word in (was, now))
        summary = f"{subject}: {' -> '.join(describe.contrasted(was, now))}"
        yield Change(kind, "changed", summary, b.name, b.inside, describe.result_lines(a, b))


def _is_trained(operator: str, key: str, was: str, now: str) -> bool:
    if operator.startswith("ai.onnx.ml::SVM") and key == "kernel_params":
        # Of gamma, coef0 and degree, scikit-learn takes the first from the data's variance.
        return was.split(",")[1:] == now.split(",")[1:]
    globs = (keys.split() for glob, keys in _TRAINED.items() if fnmatchcase(operator, glob))
    return any(fnmatchcase(key, glob) for glob in next(globs, ()))


def _moved(a: Step, b: Step, key: str) -> Magnitude | None:
    old, new = (_floats(step, key) for step in (a, b))
    if old is None or new is None or (old.dtype, old.shape) != (new.dtype, new.shape):
        return None
    return magnitude(old, new)


def _floats(step: Step, key: str) -> Tensor | None:
    value = step.original and step.original.attribute(key)
    if isinstance(value, tuple) and value and isinstance(value[0], float):
        return Tensor.of(np.array(value, np.float32))
    return value if isinstance(value, Tensor) and value.dtype.is_float else None
