"""Every argument of the algorithm: what it may be, its default and its line of documentation."""

import inspect
import math
import os
from collections.abc import Iterable
from copy import copy
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from textwrap import fill
from typing import Any, NamedTuple, Self, TypeVar

import torch as th

from sb3_a2c_variants import schedules
from sb3_a2c_variants.common.rules import (
    FINITE,
    FLAG,
    FRACTION,
    MAPPING,
    NONE,
    NOT_NEGATIVE,
    POSITIVE,
    Rule,
    instance_of,
    number,
    one_of,
    whole,
)
from sb3_a2c_variants.schedules import ScheduleLike
from sb3_a2c_variants.training.entropy import initial_coefficient


def argument(
    rule: Rule,
    doc: str,
    default: Any = MISSING,
    *,
    schedule_of: Rule | None = None,
    fixed: bool = False,
    acts_in: str = "",
) -> Any:
    """
    Declare a field of :class:`Settings`. The constructor, ``help()``, saved files and studies all follow from it.

    :param rule: The values that are allowed.
    :param default: Stock's arguments have theirs in the constructor's signature.
    :param schedule_of: Also allow a schedule whose values pass this rule.
    :param fixed: The weights or the optimizer's state depend on it, so it cannot change once the model is built.
    :param acts_in: ``"rollout"`` or ``"update"``, if it is lost where a subclass has its own code for that.
    """
    rule = rule | _schedule(schedule_of) if schedule_of else rule
    return field(
        default=default,
        metadata={"rule": rule, "doc": doc, "schedule_of": schedule_of, "fixed": fixed, "acts_in": acts_in},
    )


def _schedule(of: Rule) -> Rule:
    def accepts(value: Any) -> bool:
        schedule = schedules.parse(value) if isinstance(value, str) else value
        if isinstance(schedule, schedules.Schedule):
            return all(map(of.accepts, schedule.extremes()))
        # A user's function may keep state, so it is not tried here. Progress.value() checks each of its results.
        return callable(value)

    return Rule("a schedule of such numbers", accepts)


def _is_device(value: Any) -> bool:
    try:
        return value == "auto" or bool(th.device(value))
    except (RuntimeError, TypeError):
        return False


# Stock makes no attribute of these.
NO_ATTRIBUTE = {"use_rms_prop", "rms_prop_eps", "stats_window_size"}

AUTO = Rule("'auto', or 'auto_0.01' with a start above 0", lambda value: initial_coefficient(value) is not None)
DEVICE = Rule("'auto', 'cpu', 'cuda', 'cuda:1' or another torch device", _is_device)
SMALL = number("a finite number above 0", lambda value: 0 < value < math.inf)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A model's arguments, checked. Setting one on the model makes a new ``Settings``."""

    # Stock A2C's

    learning_rate: ScheduleLike = argument(
        NOT_NEGATIVE,
        "The optimizer's step size. It may be a schedule: a function of the progress that remains, or text such as "
        '``"linear(7e-4, 0)"``.',
        schedule_of=NOT_NEGATIVE,
    )
    n_steps: int = argument(
        whole(1), 'The steps that each environment takes between two updates. This is not the n of "n-step".'
    )
    gamma: float = argument(FRACTION, "The discount: how much a reward counts for each step that it lies ahead.")
    gae_lambda: float = argument(
        FRACTION, "GAE's lambda. 0 trusts the critic after one step, and 1 trusts the rewards to the rollout's end."
    )
    ent_coef: ScheduleLike = argument(
        AUTO | FINITE,
        'The weight of the entropy bonus: a number, a schedule, or ``"auto"`` to hold ``target_entropy``. '
        '``"auto_0.1"`` starts that at 0.1.',
        schedule_of=FINITE,
    )
    vf_coef: float = argument(NOT_NEGATIVE, "The weight of the critic's loss.")
    max_grad_norm: float = argument(
        Rule("a number above 0; float('inf') turns clipping off", POSITIVE.accepts),
        "A longer gradient is scaled down to this length.",
    )
    rms_prop_eps: float = argument(SMALL, "RMSprop's epsilon.", fixed=True)
    use_rms_prop: bool = argument(FLAG, "Use RMSprop. ``False`` uses Adam.", fixed=True)
    use_sde: bool = argument(FLAG, "Explore with state-dependent noise (gSDE), for ``Box`` actions.", fixed=True)
    sde_sample_freq: int = argument(whole(-1), "Draw gSDE's noise anew after this many steps. -1: once a rollout.")
    rollout_buffer_class: type | None = argument(
        NONE | instance_of(type, "a RolloutBuffer class"), "A subclass of SB3's buffer, for your own estimator."
    )
    rollout_buffer_kwargs: dict[str, Any] | None = argument(NONE | MAPPING, "Arguments for that class.")
    normalize_advantage: bool | str = argument(
        FLAG | one_of("running"),
        'Give each batch\'s advantages mean 0 and deviation 1. ``"running"`` divides by the deviation of the recent '
        "batches instead, so that a batch in which nothing happened is not blown up to noise.",
    )
    stats_window_size: int = argument(whole(1), "The logged mean return is over this many of the latest episodes.")
    tensorboard_log: str | os.PathLike | None = argument(
        NONE | instance_of(str | os.PathLike, "a folder's path"), "A folder for TensorBoard's logs."
    )
    policy_kwargs: dict[str, Any] | None = argument(
        NONE | MAPPING, "Arguments for the policy, such as ``net_arch``.", fixed=True
    )
    verbose: int = argument(whole(0) | FLAG, "1 prints the logs, the device and the engine.")
    seed: int | None = argument(NONE | whole(0, 2**32 - 1), "Seeds the weights, the actions and the environments.")
    device: th.device | str = argument(
        DEVICE, 'A torch device. ``"auto"`` takes a GPU if there is one, but leaves a small network on the CPU.'
    )

    # The variants

    bootstrap_steps: int | None = argument(
        NONE | whole(1),
        'The n of "n-step": use this many real rewards, then the critic. ``None`` goes to the rollout\'s end.',
        None,
    )
    full_episodes: bool = argument(
        FLAG,
        "Update on one whole episode from each environment, in place of ``n_steps`` steps.",
        False,
        acts_in="rollout",
    )
    baseline: bool = argument(
        FLAG, "``False`` weights the actor by the target, not by target minus value.", True, acts_in="update"
    )
    stop_gradient: bool = argument(
        FLAG, "``False`` lets the critic's loss also change the values inside its target.", True, acts_in="rollout"
    )
    target_entropy: ScheduleLike = argument(
        one_of("auto") | FINITE,
        'The entropy that ``ent_coef="auto"`` holds, in nats, or a schedule. ``"auto"`` is half the highest entropy '
        "of discrete actions. For continuous ones it is the entropy of a uniform draw from half their range.",
        "auto",
        schedule_of=FINITE,
    )
    probability_floor: ScheduleLike = argument(
        FRACTION,
        "For discrete actions: push back up any action whose probability is below this share of a uniform choice's. "
        "Unlike the entropy bonus, it leaves the others alone. It may be a schedule.",
        0.0,
        schedule_of=FRACTION,
        acts_in="update",
    )
    critic_learning_rate: ScheduleLike | None = argument(
        NONE | NOT_NEGATIVE,
        "A rate or a schedule for the weights that only the critic uses. ``None`` is ``learning_rate``.",
        None,
        schedule_of=NOT_NEGATIVE,
        acts_in="update",
    )
    use_masking: bool = argument(
        FLAG, "Take only the actions that the environment's ``action_masks()`` allows.", False, acts_in="rollout"
    )
    natural_gradient: bool = argument(
        FLAG,
        "Step along the Kronecker-factored natural gradient (ACKTR) in place of the optimizer. ``target_kl`` then "
        "does the job of ``learning_rate`` and ``max_grad_norm``.",
        False,
        acts_in="update",
    )
    target_kl: ScheduleLike = argument(
        one_of("auto") | NOT_NEGATIVE,
        "How much each natural-gradient step changes the policy, as a KL divergence in nats: a number or a schedule. "
        '``"auto"`` is 0.001 for every 256 samples in the batch, at most 0.01, and falls to 0 over the run.',
        "auto",
        schedule_of=NOT_NEGATIVE,
    )
    adaptive_kl: bool = argument(
        FLAG,
        "Take a shorter step whenever the natural gradient looks shorter than it has of late, as it does in a batch "
        "that misses the states where it matters. ``target_kl`` is then an upper limit.",
        False,
    )
    normalize_observations: bool = argument(
        FLAG,
        "The policy keeps the running mean and deviation of its observations, so it takes raw ones wherever it goes.",
        False,
        fixed=True,
        acts_in="update",
    )
    normalize_values: bool = argument(
        FLAG,
        "The critic learns standardised targets, and keeps its outputs when their scale moves (PopArt). "
        "The unit of reward then does not matter.",
        False,
        fixed=True,
        acts_in="update",
    )
    rescale_actions: bool = argument(
        FLAG, "The policy's -1 to 1 is the whole of a ``Box`` action space.", False, fixed=True
    )
    fan_in_init: bool = argument(
        FLAG,
        "Scale the first layers' weights to their number of inputs, and draw their biases. With few inputs, SB3's "
        "networks start all but linear.",
        False,
        fixed=True,
    )
    engine: str = argument(
        one_of("auto", "numba", "torch"),
        'What runs the networks: ``"numba"``, ``"torch"``, or ``"auto"`` for the fastest that can.',
        "auto",
    )

    def __post_init__(self) -> None:
        self.check(**vars(self))

    @classmethod
    @cache
    def declared(cls, what: str) -> dict[str, Any]:
        """One keyword of :func:`argument`, for each setting that has it."""
        return {each.name: each.metadata[what] for each in fields(cls) if each.metadata[what]}

    @classmethod
    def rules(cls) -> dict[str, Rule]:
        return cls.declared("rule")

    @classmethod
    def check(cls, **given: Any) -> None:
        """Raise a ``ValueError`` that names the first setting whose value is not allowed. Other names are ignored."""
        for name, value in given.items():
            if rule := cls.rules().get(name):
                rule.check(**{name: value})

    def changed(self, name: str, value: Any) -> Self:
        """These settings with one changed, for a model that has been built."""
        self.check(**{name: value})
        if name in self.declared("fixed") and value != getattr(self, name):
            raise ValueError(f"{name} cannot be changed, since the networks are built. Pass it to a new model.")
        settings = copy(self)  # replace() would check every field again, and a callback may do this at each step.
        vars(settings)[name] = value
        return settings

    @property
    def normalizes(self) -> bool:
        return bool(self.normalize_observations or self.normalize_values or self.rescale_actions)

    def switched_on(self, names: Iterable[str]) -> list[str]:
        """Those of these variants that are not at their default."""
        defaults = {each.name: each.default for each in fields(self)}
        return [name for name in names if name in defaults and getattr(self, name) != defaults[name]]


class Progress(NamedTuple):
    """
    Where a run stands, for its schedules.

    :param remaining: From 1 at the start of ``learn()`` to 0 at its end.
    :param steps: The model's ``num_timesteps``.
    """

    remaining: float
    steps: int

    @classmethod
    def at(cls, steps: int, total_steps: float) -> "Progress":
        # Stock's goes below zero on the last update, where a linear schedule then gives a negative rate.
        return cls(1.0 - steps / total_steps if steps < total_steps else 0.0, steps)

    def value(self, name: str, schedule: ScheduleLike) -> float:
        """The present value of the setting ``name``, checked."""
        if type(schedule) is float:
            return schedule
        if type(schedule) is schedules.Constant:
            return schedule.value
        value: Any = schedules.value_at(schedule, self.remaining, self.steps)
        # An array or a tensor of one number will do.
        result = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if not (rule := Settings.declared("schedule_of")[name]).accepts(result):
            raise ValueError(
                f"The schedule for {name} returned {value!r} with {self.remaining:.3g} of the run remaining. "
                f"It must return {rule.allowed}."
            )
        return float(result)


class Watched:
    """An attribute that is set through ``change_setting``. With no ``__get__``, it is as fast to read as any."""

    def __init__(self, name: str = "") -> None:
        self._name = name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: Any, value: Any) -> None:
        model.change_setting(self._name, value)


Algorithm = TypeVar("Algorithm", bound=type)


def takes_settings(algorithm: Algorithm) -> Algorithm:
    """Give each field of ``algorithm.settings_class`` an attribute, a place in the signature and a docstring line."""
    settings, constructor = vars(algorithm)["settings_class"], vars(algorithm)["__init__"]
    own = [each for each in fields(settings) if each.name in inspect.get_annotations(settings)]
    for each in own:
        if each.name not in NO_ATTRIBUTE:
            setattr(algorithm, each.name, Watched(each.name))
    *named, variants = inspect.signature(constructor).parameters.values()
    keywords = [
        inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
        for each in own
        if each.default is not MISSING
    ]
    constructor.__signature__ = inspect.Signature([*named, *keywords, variants], return_annotation=None)
    lines = [fill(f":param {each.name}: {each.metadata['doc']}", 110, subsequent_indent="    ") for each in own]
    algorithm.__doc__ = "\n".join([inspect.getdoc(algorithm) or "", *lines])
    return algorithm
