"""Whether a gain is more than noise."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

# Two starts of the same server differ by a little, which repeats within one start cannot show.
LEAST_GAIN = 1.03
# Student's t, one-sided at 97.5%, by degrees of freedom. A tune makes several comparisons, so 95% would be too kind.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


def gain(new: Sequence[float], old: Sequence[float]) -> float:
    """The ratio of geometric means."""
    return math.exp(fmean(map(math.log, new)) - fmean(map(math.log, old)))


def beats(new: Sequence[float], old: Sequence[float], others: Iterable[Sequence[float]] = ()) -> bool:
    """Higher is better. The noise is the scatter of repeats, pooled over these two and the `others`."""
    if len(new) < 2 or min(new) <= max(old) or any(gain([one], old) < LEAST_GAIN for one in new):
        return False
    groups = [[*map(math.log, group)] for group in (new, old, *others) if len(group) > 1]
    freedom = sum(len(group) - 1 for group in groups)
    variance = sum((one - fmean(group)) ** 2 for group in groups for one in group) / freedom
    error = math.sqrt(variance * (1 / len(new) + 1 / len(old)))
    return math.log(gain(new, old)) > _T[min(freedom, len(_T)) - 1] * error
