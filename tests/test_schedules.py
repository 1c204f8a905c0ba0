"""Schedules: their values, their text, and how a model follows them."""

import contextlib
import math
import pickle
import random
from dataclasses import dataclass

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.utils import LinearSchedule

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.schedules import Constant, Cosine, Exponential, Linear, Piecewise, Schedule, parse
from tests.stock import Hooks
from tests.toy_envs import diaries

REMAINING = [1, 0.75, 0.5, 0, -0.1]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.25", [0.25] * 5),
        ("1e-3", [0.001] * 5),
        ("constant(2)", [2] * 5),
        ("lin_0.04", [0.04, 0.03, 0.02, 0, 0]),
        (" linear(start=4, end=-4) ", [4, 2, 0, -4, -4]),
        ("cosine(1, 0)", [1, (1 + math.sqrt(0.5)) / 2, 0.5, 0, 0]),
        ("exponential(1, 0.0001)", [1, 0.1, 0.01, 0.0001, 0.0001]),
        ("piecewise((0.25, 8), (0.75, 4), [0.9, 6])", [8, 8, 6, 6, 6]),
    ],
)
def test_values(text, values):
    assert [parse(text)(remaining) for remaining in REMAINING] == pytest.approx(values)


def random_schedule(rng):
    def number():
        return rng.choice([1, 3, rng.random(), 10 ** rng.uniform(-30, 30)])

    steps = rng.choice([None, 1, rng.randrange(1, 10**12)])
    kind = rng.choice([Constant, Linear, Cosine, Exponential, Piecewise])
    if kind is Piecewise:
        fractions = sorted(rng.random() for _ in range(rng.randrange(2, 6)))
        return kind(*[(fraction, -number()) for fraction in fractions], steps=steps)
    return kind(*[number() for _ in range(1 if kind is Constant else 2)], steps=steps)


def test_any_schedule_survives_its_text_and_stays_within_its_extremes():
    rng = random.Random(0)
    for _ in range(500):
        schedule = random_schedule(rng)
        assert parse(str(schedule)) == schedule == pickle.loads(pickle.dumps(schedule))
        low, high = min(schedule.extremes()), max(schedule.extremes())
        slack = 1e-12 * max(abs(low), abs(high))
        assert low - slack <= schedule(rng.uniform(-0.2, 1), rng.randrange(10**12)) <= high + slack


def test_damaged_text_gives_a_finite_schedule_or_a_value_error():
    rng, read = random.Random(1), 0
    pieces = [*"(),=.-*[]{}'_ej0\0\n\\", "", "nan", "1e999", "None", "True", "steps=", "lin_", "linear", "9" * 400]
    for _ in range(3000):
        text = str(random_schedule(rng))
        at = rng.randrange(len(text))
        with contextlib.suppress(ValueError):
            schedule = parse(text[:at] + rng.choice(pieces) + text[at + rng.randrange(4) :])
            assert math.isfinite(schedule(rng.random(), 5))
            read += 1
    assert 100 < read < 2000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not well formed"),
        ("linear(1, 0", "not well formed"),
        ("lineer(1, 0)", "'lineer' is not one of"),
        ("linear(1)", "end"),
        ("linear(1, 0, 100)", "takes"),
        ("linear(1, 1/2)", "'1 / 2' is not a number"),
        ("linear(1, True)", "not a finite number"),
        ("lin_nan", "not a finite number"),
        ("linear(1, 0, steps=0)", "steps must be"),
        ("linear(1, 0, steps=2.5)", "steps must be"),
        ("linear(1, 0, steps=1, steps=2)", "given twice"),
        ("exponential(1, 0)", "above zero"),
        ("piecewise((0, 1))", "at least two"),
        ("piecewise((0.5, 1), (0.5, 0))", "must rise"),
        ("piecewise((0, 1), (1000, 0))", "between 0 and 1"),
        ("(" * 4000, "not well formed"),
        ("1" * 10_001, "10000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_text_is_never_run(tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for text in touch, f"linear({touch}, 0)", f"{touch}.close()", f"linear(1, 0, steps={touch})":
        with pytest.raises(ValueError):
            parse(text)
    assert not list(tmp_path.iterdir())


def applied(name, schedule, calls):
    """The value that each update logs. One takes 10 steps."""
    model, values = A2CVariant("MlpPolicy", diaries(2), **{name: schedule}), {}

    def note(callback):
        if model._n_updates and f"train/{name}" in model.logger.name_to_value:
            values[model._n_updates] = model.logger.name_to_value[f"train/{name}"]

    for steps in calls:
        model.learn(steps, Hooks(rollout_start=note, training_end=note), reset_num_timesteps=False)
    return list(values.values())


@dataclass(frozen=True)
class Ramp(Schedule):
    top: float

    def at(self, elapsed):
        return self.top * (1 - elapsed)


@pytest.mark.parametrize("name", ["learning_rate", "ent_coef"])
@pytest.mark.parametrize(
    "schedule",
    ["linear(0.035, 0)", "lin_0.035", Linear(0.035, 0), LinearSchedule(0.035, 0, 1), lambda p: 0.035 * p, Ramp(0.035)],
)
def test_every_form_is_followed_and_never_goes_below_zero(name, schedule):
    assert applied(name, schedule, [35]) == pytest.approx([0.025, 0.015, 0.005, 0])


@pytest.mark.parametrize("name", ["learning_rate", "ent_coef"])
def test_steps_follow_the_model_across_calls(name):
    assert applied(name, "linear(0.04, 0, steps=40)", [20, 10, 20]) == pytest.approx([0.03, 0.02, 0.01, 0, 0])


def test_stock_takes_our_schedules_unless_they_count_steps():
    stock = A2C("MlpPolicy", diaries(2), Cosine(0.01, 0.001)).learn(20)
    assert stock.logger.name_to_value["train/learning_rate"] == pytest.approx(0.001)
    with pytest.raises(ValueError, match="follows num_timesteps"):
        A2C("MlpPolicy", diaries(2), Linear(0.01, 0, steps=100)).learn(20)
