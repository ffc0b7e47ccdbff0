"""`regress`: corrupt a model's options one at a time, and check what becomes of each variant."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from litelower.planning.registry import Backends, make_backends
from litelower.tools.regress.judge import GOOD_OUTCOMES, Outcome, plan_for_judging
from litelower.tools.regress.mutations import Mutation, list_mutations
from litelower.tools.regress.sources import Models, find_models
from litelower.tools.regress.worker import judge_all
from litelower_models.diagnostics import printable
from litelower_models.files import write_atomically
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Variant:
    model: str
    subgraph: int
    node: int
    op: str
    kind: str
    change: str
    outcome: Outcome
    detail: str
    saved: str | None = None

    @property
    def ok(self) -> bool:
        return self.outcome in GOOD_OUTCOMES

    def __str__(self) -> str:
        place = f"{f'subgraph {self.subgraph} ' if self.subgraph else ''}node {self.node} {self.op}"
        lines = [f"{self.outcome}: {self.model} {place}: {self.change}", *self.detail.splitlines()]
        lines += [f"saved as {self.saved}"] if self.saved else []
        return "\n  ".join(map(printable, lines))


@dataclass(frozen=True, repr=False)
class Regression:
    """Every variant that was tried. It is true if none failed, so a test can assert it."""

    variants: tuple[Variant, ...]
    possible: int  # how many variants the models have in all
    seed: int
    backends: tuple[str, ...]

    @property
    def failures(self) -> list[Variant]:
        return [variant for variant in self.variants if not variant.ok]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(variant.outcome for variant in self.variants)
        return {outcome: found[outcome] for outcome in get_args(Outcome)}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        summary = f"{len(self.failures)} of {len(self.variants)} variants failed"
        return "\n".join([summary, *map(str, self.failures)])

    def to_dict(self) -> dict[str, Any]:
        head = {"format_version": FORMAT_VERSION, "ok": self.ok, "counts": self.counts}
        return head | asdict(self)


def regress(
    models: Models,
    *,
    samples: int | None = None,
    seed: int = 0,
    backends: Backends | None = None,
    save: str | os.PathLike[str] | None = None,
    timeout: float = 60,
    progress: Callable[[int, int], None] | None = None,
) -> Regression:
    """Try the variants of one model or several, or `samples` of them in all.

    Failing variants are written to the folder `save`. `progress` gets the counts done and in all.
    Raises ModelError if a model is ill-formed as it stands.
    """
    if (samples is not None and samples < 1) or not timeout > 0:
        raise ValueError("samples and timeout must be positive")
    chosen, sources = make_backends(backends), find_models(models)[0]
    if save is not None:
        Path(save).mkdir(parents=True, exist_ok=True)
    possible = {}
    for name, source in sources.items():
        plan_for_judging(model := read_model(source, mapped=True)).raise_for_errors()
        possible[name] = len(list_mutations(model, seed))
    shares, variants = _share(samples, possible), list[Variant]()
    for name, source in sources.items():
        model = read_model(source)
        mutations = list_mutations(model, seed)
        numbers = sorted(random.Random(seed).sample(range(len(mutations)), shares[name]))
        sampled = [mutations[number] for number in numbers]
        judgements = judge_all(model, sampled, list(chosen.values()), seed, timeout)
        for number, judgement in zip(numbers, judgements, strict=True):
            mutation, saved = mutations[number], None
            if save is not None and judgement.outcome not in GOOD_OUTCOMES:
                saved = _save(Path(save), name, f"seed{seed}-{number}", mutation, model)
            where = (name, mutation.subgraph, mutation.node, mutation.replacement.op)
            variants.append(Variant(*where, mutation.kind, mutation.description, *judgement, saved))
            if progress:
                progress(len(variants), sum(shares.values()))
    return Regression(tuple(variants), sum(possible.values()), seed, tuple(chosen))


def _share(samples: int | None, possible: dict[str, int]) -> dict[str, int]:
    """Equal parts, where what a small model cannot use goes to the larger ones."""
    left, shares = sum(possible.values()) if samples is None else samples, dict[str, int]()
    for name in sorted(possible, key=possible.__getitem__):
        shares[name] = min(possible[name], left // (len(possible) - len(shares)))
        left -= shares[name]
    return shares


def _save(folder: Path, name: str, label: str, mutation: Mutation, model: Model) -> str:
    stem = name.removesuffix(".tflite").replace("/", "_")
    path = folder / f"{stem}-node{mutation.subgraph}.{mutation.node}-{label}.tflite"
    write_atomically(path, write_model(mutation.apply(model)))
    return str(path)
