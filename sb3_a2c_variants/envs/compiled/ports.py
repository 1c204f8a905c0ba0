"""Finding the compiled environment in, or for, what ``gymnasium.make`` returns."""

from typing import Any

import gymnasium as gym
from gymnasium.envs import classic_control, toy_text
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.compat.gymnasium import time_limit_of
from sb3_a2c_variants.envs.compiled import classic
from sb3_a2c_variants.envs.compiled.env import CompiledEnv, prepare
from sb3_a2c_variants.envs.compiled.tabular import Tabular

PORTS: dict[type, Any] = {
    classic_control.CartPoleEnv: classic.CartPole,
    classic_control.AcrobotEnv: classic.Acrobot,
    classic_control.MountainCarEnv: classic.MountainCar,
    classic_control.Continuous_MountainCarEnv: classic.MountainCarContinuous,
    classic_control.PendulumEnv: classic.Pendulum,
    toy_text.FrozenLakeEnv: Tabular,
    toy_text.CliffWalkingEnv: Tabular,
    toy_text.TaxiEnv: Tabular,
}
UNCOMPILED = "To run it uncompiled, use a DummyVecEnv, or `vectorize: dummy`."


def as_compiled(env: gym.Env) -> CompiledEnv:
    """The bare environment or its port, with the time limit that was wrapped around it."""
    if reason := why_not_compiled(env):
        raise ValueError(f"{reason} {UNCOMPILED}")
    bare = env.unwrapped
    compiled = bare if isinstance(bare, CompiledEnv) else PORTS[type(bare)](bare)
    if limits := [time_limit_of(each) for each in _wrappers(env) if isinstance(each, TimeLimit)]:
        # The same object may be wrapped again, with another limit.
        own, applied = vars(compiled).get("limit_before_wrappers", (None, None))
        own = own if compiled.max_episode_steps == applied else compiled.max_episode_steps
        compiled.max_episode_steps = min(filter(None, [*limits, own]))
        vars(compiled)["limit_before_wrappers"] = own, compiled.max_episode_steps
    compiled.spec = bare.spec
    prepare(compiled)
    return compiled


def is_compilable(env: Any) -> bool:
    """Whether it is a user's ``CompiledEnv``, with nothing around it that a batch would lose."""
    return isinstance(env, gym.Env) and isinstance(env.unwrapped, CompiledEnv) and not why_not_compiled(env)


def why_not_compiled(env: gym.Env) -> str | None:
    bare, name = env.unwrapped, type(env.unwrapped).__name__
    if not (isinstance(bare, CompiledEnv) or type(bare) in PORTS):
        return (
            f"{name} is not a CompiledEnv, and has no built-in port. There are ports of CartPole, Acrobot, "
            "MountainCar, MountainCarContinuous, Pendulum, FrozenLake, CliffWalking and Taxi."
        )
    if method := overridden(bare, CompiledEnv if isinstance(bare, CompiledEnv) else type(bare), "step", "reset"):
        return f"{name} has a {method}() of its own, which a batch would skip. Put its work in {method}_state()."
    if isinstance(bare, CompiledEnv) and type(bare).action_masks is not CompiledEnv.action_masks:
        return f"{name} has an action_masks() of its own, which a batch would skip. Define allowed_actions() instead."
    if bare.render_mode == "human":
        return 'A compiled batch does not draw at each step, as render_mode="human" asks.'
    for wrapper in _wrappers(env):
        if type(wrapper) is Monitor and (wrapper.results_writer or wrapper.info_keywords):
            return "A compiled batch would skip this Monitor's file or keywords. Put a VecMonitor around the batch."
        if type(wrapper) not in (Monitor, TimeLimit, OrderEnforcing, PassiveEnvChecker):
            return f"A compiled batch would skip the wrapper {type(wrapper).__name__}. Do its work in the environment."
    return None


def _wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []
