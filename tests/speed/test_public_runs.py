"""The constants in data/speed.json against the runs that they were fitted to. fit.py has the error on other models."""

import statistics

from instinct_serve.planning.speed import speed_of
from recipes.support import CORPUS, needs_corpus
from speed.public_runs import read_runs


@needs_corpus
def test_predictions_are_close_and_their_ranges_hold():
    errors, held = [], []
    for run in read_runs(CORPUS):
        speed = speed_of(run.plan, run.checkpoint, run.workload)
        low, high = speed.output_tokens_per_s_range
        errors.append(abs(speed.output_tokens_per_s / run.output_tokens_per_s - 1))
        held.append(low <= run.output_tokens_per_s <= high)
    assert statistics.median(errors) < 0.15 and statistics.mean(held) > 0.85
