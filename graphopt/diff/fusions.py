"""Changes to fusions. A fusion is the steps in it: its name changes with every release."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphopt.diff import describe
from graphopt.diff.align import Pairing
from graphopt.diff.changes import Change
from graphopt.diff.outline import Fusion, Outline, Step

_STEPS_TO_PRODUCT = 5


def fusion_changes(old: Outline, new: Outline, pairing: Pairing) -> Iterator[Change]:
    yield from _regroupings("fusion", old.fusions, new.fusions, pairing)
    for device, kernels in old.device_kernels.items():
        if (heirs := new.device_kernels.get(device)) is not None:
            yield from _regroupings(f"{device.upper()} kernel", kernels, heirs, pairing)


def _regroupings(
    noun: str, old: Sequence[Fusion], new: Sequence[Fusion], pairing: Pairing
) -> Iterator[Change]:
    """One is `lost` if none of it is fused now, and `split` if what is left is not all in one."""
    home = {step: index for index, fusion in enumerate(new) for step in fusion}
    continued: set[int] = set()
    for fusion in old:
        survivors = [pairing[step] for step in fusion if step in pairing]
        homes = dict.fromkeys(home.get(step) for step in survivors)
        heirs = [new[index] for index in homes if index is not None]
        continued.update(index for index in homes if index is not None)
        if len(homes) == len(heirs) == 1 and len(fusion) == len(survivors) == len(heirs[0]):
            continue
        action = "lost" if not heirs else "split" if len(homes) > 1 else "changed"
        lines = [f"- {_listed(fusion)}", *(f"+ {_listed(heir)}" for heir in heirs)]
        yield _change(noun, action, fusion, (survivors or list(fusion))[-1], lines * bool(heirs))
    for index, fusion in enumerate(new):
        if index not in continued:
            yield _change(noun, "gained", fusion, fusion[-1], [])


def lost_attention(old: Outline, new: Outline, pairing: Pairing) -> Iterator[Change]:
    """Attention operators that are gone, unless others of any kind have taken their places."""
    paired = set(pairing.values())
    went = [step for step in old.steps if step not in pairing and step.is_attention]
    came = [step for step in new.steps if step not in paired]
    spelled_out = _attention_weights(new.steps)
    places = [step for step in came if step in spelled_out]
    # One that falls apart is lost even if another is gained elsewhere.
    count = max(len(went) - sum(step.is_attention for step in came), len(places))
    for step, place in zip(went[:count], [*places, *went], strict=False):
        summary = f"attention lost: {describe.title(step)}"
        yield Change("fusions", "lost", summary, place.name, place.inside)


def _attention_weights(steps: Sequence[Step]) -> set[Step]:
    """The Softmaxes that a matrix product reads, perhaps through a mask, a cast or a view."""
    near = {step for step in steps if step.kind.endswith(("MatMul", "Einsum"))}
    for _ in range(_STEPS_TO_PRODUCT):
        near |= {source for step in near for source in step.sources}
    return {step for step in near if step.kind == "Softmax"}


def _listed(fusion: Fusion) -> str:
    return " ".join(map(describe.title, fusion))


def _change(noun: str, action: str, fusion: Fusion, place: Step, lines: list[str]) -> Change:
    summary = f"{noun} {action}: {describe.operators(fusion)}"
    return Change("fusions", action, summary, place.name, place.inside, lines)
