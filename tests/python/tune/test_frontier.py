"""The choice of plans, on made-up harms and scores."""

import itertools
import math
import random

import pytest

from narrowbit._tune.frontier import Frontier
from narrowbit._tune.parts import Choice, Part
from narrowbit._tune.search import search, tightened
from narrowbit._tune.timeline import Timeline


def random_parts(seed, count):
    generator, parts = random.Random(seed), []
    for index in range(count):
        weights, harm = generator.randint(1, 9), generator.lognormvariate(-6, 1.5)
        choices = (
            Choice("int4", weights, generator.random(), harm),
            Choice("int8", 2 * weights, generator.random(), harm * generator.random() ** 3),
            Choice("float", 4 * weights, 0.5 + generator.random(), 0),
        )
        parts.append(Part("layers", (str(index),), weights, choices, {}))
    return parts


def total(picks, field):
    return sum(getattr(choice, field) for choice in picks)


@pytest.mark.parametrize(("goal", "cost"), [("size", "size"), ("speed", "seconds")])
@pytest.mark.parametrize("seed", range(5))
def test_no_plan_beats_one_on_the_frontier(goal, cost, seed):
    parts = random_parts(seed, 6)
    every = itertools.product(*(part.choices for part in parts))
    points = [(total(picks, cost), total(picks, "harm")) for picks in every]
    frontier = Frontier(parts, goal)
    assert total(frontier[0], cost) == min(points)[0]
    assert frontier.harms == sorted(frontier.harms, reverse=True)
    for picks in frontier:
        assert any(choice.scheme != "float" for choice in picks)
        least = min(harm for own, harm in points if own <= total(picks, cost))
        assert total(picks, "harm") == pytest.approx(least)


def test_a_budget_is_kept_and_used():
    parts = random_parts(0, 40)
    frontier = Frontier(parts, "size")
    for budget in range(total(frontier[0], "size"), total(frontier[-1], "size"), 7):
        picks = frontier.best_within(budget)
        assert budget - 18 < total(picks, "size") <= budget
        fitting = (one for one in frontier if total(one, "size") <= budget)
        assert total(picks, "harm") <= min(total(one, "harm") for one in fitting)
    assert any(choice.scheme != "float" for choice in frontier.best_within(10**9))


def test_there_is_no_plan_where_float_is_fastest():
    choices = Choice("int8", 1, 2.0, 0.1), Choice("float", 2, 1.0, 0)
    assert not Frontier([Part("layers", ("a",), 1, choices, {})], "speed")


LAWS = {
    "as estimated": lambda harm: harm,
    "three times worse": lambda harm: 3 * harm,
    "five times better": lambda harm: harm / 5,
    "a root": lambda harm: 0.3 * harm**0.5,
    "with a floor": lambda harm: 0.02 + harm,
    "broken when cheap": lambda harm: math.nan if harm > 0.025 else 2 * harm,
}


@pytest.mark.parametrize("first_harm", [0.04, None])
@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
def test_the_search_ends_just_within_the_limit(law, first_harm):
    frontier = Frontier(random_parts(1, 200), "size")
    index = search(frontier, 0.04, first_harm, lambda index: law(frontier.harms[index]))
    assert 0.8 * 0.04 < law(frontier.harms[index]) <= 0.04


@pytest.mark.parametrize("score", [0.0401, 1.0, math.inf, math.nan])
def test_tightening_soon_reaches_the_last_plan(score):
    frontier, failures = Frontier(random_parts(1, 200), "size"), {0: score}
    while max(failures) < len(frontier) - 1:
        failures[tightened(frontier, 0.04, failures)] = score
    assert len(failures) <= 12
    assert max(failures) == len(frontier) - 1


def test_progress_is_of_the_whole_search():
    reports = []
    timeline = Timeline(lambda *report: reports.append(report))
    stages = ("Loading", "Calibrating", "Measuring sensitivity", "Gating plan 1", "Gating plan 2")
    for stage in stages:
        for done in range(4):
            timeline(stage, done, 4)
    counts = [done for _, done, _ in reports]
    assert counts == sorted(counts)
    assert all(done < whole for _, done, whole in reports)
    assert reports[-1][1] > 0.9 * reports[-1][2]
