"""Decide which change to measure next, and which gains are real. There is no I/O here.

Each change challenges the best settings so far. Gains are logarithms of ratios, so that they add.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean, stdev

from llama_gateway.tools.tune.levers import Change, Settings
from llama_gateway.tools.tune.sample import Goals, Pair, Sample

LEAST_GAIN = math.log(1.05)  # A smaller one is not worth a setting, even if it is real.
_MOST_PAIRS = 8
# Until repeats show this machine's noise, assume that of a shared cloud instance. It is the
# standard deviation of one pair's gain, by whether the pair was interleaved.
_ASSUMED_NOISE = {True: 0.05, False: 0.12}
_ASSUMED_REPEATS = 3  # how many real repeats that assumption weighs
# A dozen changes are each judged several times, so one judgement may err only once in 200.
_Z = 2.58


class Verdict(StrEnum):
    UNTRIED = "not reached"
    OPEN = "within the noise"
    KEPT = "kept"
    REPLACED = "replaced"
    NO_GAIN = "no gain"
    FAILED = "failed"


@dataclass
class Trial:
    """One change, and its pairs against one incumbent."""

    change: Change
    pairs: list[Pair] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    verdict: Verdict = Verdict.UNTRIED
    assumed_noise: float = _ASSUMED_NOISE[False]
    margin: float = 0  # what the gain had to exceed when it was last judged
    failure: str = ""

    @property
    def gain(self) -> float:
        return fmean(self.gains)

    @property
    def hope(self) -> float:
        """The gain to expect. The noisier the pairs, the more the change's promise still counts."""
        weight = (self.assumed_noise / _ASSUMED_NOISE[False]) ** 2
        return (weight * self.change.promise + sum(self.gains)) / (weight + len(self.gains))


class Search:
    def __init__(self, changes: Iterable[Change], goals: Goals) -> None:
        self.trials = [Trial(change) for change in changes]
        self.goals = goals
        self.default_samples: list[Sample] = []
        self.best_samples = self.default_samples  # until a change is kept
        self.total_gain = 0.0
        self._outdated: list[Trial] = []  # These still tell the noise.

    @property
    def best(self) -> Settings:
        return _settings(self._kept())

    def challenger(self, trial: Trial) -> Settings:
        return _settings([*self._kept(), trial.change])

    def next(self) -> Trial | None:
        undecided = (t for t in self.trials if t.verdict in (Verdict.UNTRIED, Verdict.OPEN))
        return max(
            (t for t in undecided if len(t.pairs) < _MOST_PAIRS), key=lambda t: t.hope, default=None
        )

    def record(self, trial: Trial, pair: Pair, affordable: float = 0) -> None:
        """`affordable` is how many such pairs the whole time budget holds."""
        # Two pairs can agree by chance, so where pairs are cheap, a change must win more of them.
        needed = min(5, max(2, affordable // 6))
        self.best_samples.append(pair.incumbent)
        if pair.challenger.failure:
            trial.verdict, trial.failure = Verdict.FAILED, pair.challenger.failure
            return
        trial.pairs.append(pair)
        trial.gains.append(self.goals.gain(pair))
        trial.assumed_noise = max(map(self._assumed_noise, trial.pairs))
        error, trial.margin = self._uncertainty(trial)
        if pair.challenger.overtaken or trial.gain + error < LEAST_GAIN:
            trial.verdict = Verdict.NO_GAIN
        elif len(trial.pairs) >= needed and trial.gain > max(trial.margin, LEAST_GAIN):
            self._keep(trial)
        else:
            trial.verdict = Verdict.OPEN

    def _assumed_noise(self, pair: Pair) -> float:
        """The penalty for a missed goal squares a percentile, which is noisier than a rate."""
        missed = not (self.goals.met(pair.incumbent) and self.goals.met(pair.challenger))
        return _ASSUMED_NOISE[pair.interleaved] * (2 if missed else 1)

    def _uncertainty(self, trial: Trial) -> tuple[float, float]:
        """The standard error of a trial's gain, and the margin that a real gain must exceed.

        The noise is pooled from how far the repeats of every trial disagree. A trial whose own
        repeats disagree more is judged by those.
        """
        squares = freedom = float(_ASSUMED_REPEATS)
        for each in (*self.trials, *self._outdated):
            squares += sum(((gain - each.gain) / each.assumed_noise) ** 2 for gain in each.gains)
            freedom += max(0, len(each.gains) - 1)
        pooled = trial.assumed_noise * math.sqrt(squares / freedom)
        own = stdev(trial.gains) if len(trial.gains) > 1 else 0
        error = max(pooled, own) / math.sqrt(len(trial.gains))
        student = _Z + (_Z**3 + _Z) / (4 * freedom)  # Student's t, by Fisher's expansion
        return error, student * error

    def _kept(self) -> list[Change]:
        return [trial.change for trial in self.trials if trial.verdict is Verdict.KEPT]

    def _keep(self, winner: Trial) -> None:
        for index, trial in enumerate(self.trials):
            if trial.verdict is Verdict.KEPT and trial.change.lever == winner.change.lever:
                trial.verdict = Verdict.REPLACED
            elif trial.verdict is Verdict.OPEN and trial is not winner:
                self._outdated.append(trial)  # It was measured against the old incumbent.
                self.trials[index] = Trial(trial.change)
        winner.verdict = Verdict.KEPT
        self.total_gain += winner.gain
        self.best_samples = [pair.challenger for pair in winner.pairs]


def _settings(changes: Sequence[Change]) -> Settings:
    latest = {change.lever: change for change in changes}
    return {name: value for change in latest.values() for name, value in change.settings}


def next_callers(samples: Sequence[Sample], goals: Goals) -> int | None:
    """The number of callers to try next for the most that meet the goals, or None when found."""
    missed = min((each.callers for each in samples if not goals.met(each)), default=None)
    met = sorted(
        (each.callers, each.rate)
        for each in samples
        if goals.met(each) and each.callers < (missed or math.inf)
    )
    most, rate = met[-1] if met else (0, 0)
    if missed:
        return (most + missed) // 2 if missed - most > max(1, most // 4) else None
    fewer = [other for callers, other in met if callers < most]
    saturated = fewer and math.log(rate / fewer[-1]) < LEAST_GAIN
    return None if saturated else 2 * most


def capacity(samples: Sequence[Sample], goals: Goals) -> Sample | None:
    """The sample with the highest rate that met the goals, where no fewer callers missed them."""
    missed = min((each.callers for each in samples if not goals.met(each)), default=math.inf)
    return max((s for s in samples if s.callers < missed), key=lambda s: s.rate, default=None)
