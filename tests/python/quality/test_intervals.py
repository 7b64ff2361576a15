import numpy as np
import pytest

from narrowbit._quality.intervals import mean_interval


def test_a_large_sample_gives_the_textbook_interval():
    values = np.random.default_rng(1).normal(3, 2, 4000)
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    expected = (values.mean() - margin, values.mean() + margin)
    assert mean_interval(values) == pytest.approx(expected, abs=0.1 * margin)
    assert mean_interval(values) == mean_interval(list(values))


def test_it_covers_the_true_mean_of_few_values_19_times_in_20():
    samples = np.random.default_rng(2).normal(size=(1000, 8))
    covered = [low <= 0 <= high for low, high in map(mean_interval, samples)]
    assert 0.92 < np.mean(covered) < 0.97  # plain percentiles cover 0.88


@pytest.mark.parametrize("values", [[], [1.0], [1.0, np.nan], [1.0, np.inf]])
def test_there_is_none_without_two_finite_values(values):
    assert mean_interval(values) is None
