"""What surrounds an ``A2CVariant``'s ``learn()``: the checks before it, and the clean-up however it ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch as th

from sb3_a2c_variants.common.rules import NONE, number, whole
from sb3_a2c_variants.training.conflicts import refuse_conflicts

STEPS = number("a number", lambda value: value == value)


def refuse_unless_ready(model: Any, total_timesteps: int, log_interval: int | None) -> None:
    STEPS.check(total_timesteps=total_timesteps)
    (NONE | whole(1)).check(log_interval=log_interval)
    if model.env is None:
        raise ValueError("The model has no environment. Pass env= to load(), or call set_env().")
    refuse_conflicts(model.settings, model.policy, model.env, model.rollout_buffer)
    model.engines.current()


@contextmanager
def cleaning_up(model: Any) -> Iterator[None]:
    """``model.until_learn_ends`` is set within this block, and unwound at its end."""
    with ExitStack() as model.until_learn_ends:
        model.until_learn_ends.callback(setattr, model, "until_learn_ends", None)
        # Ctrl-C on the way into or out of a no_grad() would leave autograd off for the whole process.
        model.until_learn_ends.callback(th.set_grad_enabled, th.is_grad_enabled())
        yield
