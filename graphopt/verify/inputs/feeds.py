"""Inputs for a check: the user's, or made-up ones."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import InputError
from graphopt.ir import dtypes
from graphopt.ir.model import Model
from graphopt.ir.tensor import Array
from graphopt.ir.types import Type
from graphopt.verify.inputs import feed_files
from graphopt.verify.inputs.guessing import Guesser

Feeds = dict[str, Any]
FeedSource = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Sample:
    """One set of the user's feeds, and where it came from."""

    label: str
    feeds: Feeds


def made_up(model: Model) -> Iterator[Feeds]:
    """Guesses, the most telling first."""
    return Guesser(model).first()


def flipped(feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
    """The feeds with each of their switches the other way, since an If runs only one branch."""
    for name, array in feeds.items():
        if isinstance(array, np.ndarray) and array.dtype == bool and array.size == 1:
            yield name, {**feeds, name: np.asarray(~array)}


def samples(model: Model, given: FeedSource | Sequence[FeedSource] | None) -> list[Sample]:
    """Every set of feeds in some mappings, files and folders."""
    sources = [given] if isinstance(given, Mapping | str | os.PathLike) else given or ()
    found = []
    for number, source in enumerate(sources):
        if isinstance(source, Mapping):
            found.append(Sample(f"inputs[{number}]", checked(model, source)))
        else:
            found += [Sample(str(p), checked(model, p)) for p in feed_files.sets_in(Path(source))]
    return found


def checked(model: Model, given: FeedSource) -> Feeds:
    """The user's feeds, which must fit the model's inputs, in the types of those."""
    if not isinstance(given, Mapping):
        read = feed_files.read(Path(given), model)
        try:
            return checked(model, read)
        except InputError as error:
            raise InputError(f"{given}: {error}") from None
    inputs = {value.name: value.type for value in model.graph.inputs}
    if unknown := given.keys() - inputs.keys():
        raise InputError(
            f"the feeds have {min(unknown)!r}, but the inputs are: {', '.join(inputs)}"
        )
    if absent := inputs.keys() - given.keys() - model.defaults.keys():
        raise InputError(f"the feeds lack the input {min(absent)!r}")
    return {name: _fitted(name, feed, inputs[name]) for name, feed in given.items()}


def _fitted(name: str, feed: Any, type: Type) -> Any:
    if feed is None or not (type.dtype.is_plain or type.dtype is dtypes.STRING):
        return feed
    if type.is_sequence:
        items = enumerate(feed if np.iterable(feed) else [feed])
        return [_fitted(f"{name}[{i}]", item, Type(type.dtype)) for i, item in items]
    try:
        array = np.asarray(feed)
    except ValueError as error:
        raise InputError(f"the feed {name!r} is not an array: {error}") from None
    complaint = f"the feed {name!r} is {array.dtype}{list(array.shape)}, not {type}"
    sizes = zip(type.shape or (), array.shape, strict=False)
    if type.rank not in (None, array.ndim) or any(d.static not in (None, n) for d, n in sizes):
        raise InputError(complaint)
    try:
        return _strings(array) if type.dtype is dtypes.STRING else _numbers(array, type.dtype)
    except ValueError as error:
        raise InputError(f"{complaint}, and {error}") from None


def _strings(array: Array) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise ValueError("it holds something other than text")
    texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    return np.array(texts, object).reshape(array.shape)


def _numbers(array: Array, dtype: dtypes.DType) -> Array:
    """A float may be rounded, but must stay finite. Any other number must stay what it is."""
    if array.dtype == dtype.numpy:
        return array
    if array.dtype == np.dtype("V2") and dtype is dtypes.BFLOAT16:  # as NumPy saves this type
        return array.view(dtype.numpy)
    if array.dtype.kind not in "biuf" and array.dtype != dtypes.BFLOAT16.numpy:
        raise ValueError("it holds something other than real numbers")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
        if dtype.is_float and array.dtype.kind not in "iu":
            harmed = np.isfinite(converted) != np.isfinite(array)
        else:
            harmed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if harmed.any():
        raise ValueError(f"{dtype} cannot hold its {array[harmed][0]}")
    return converted
