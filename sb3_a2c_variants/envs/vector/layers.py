"""Take a vector environment apart into its wrappers and its source, and refuse what cannot be adapted."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation, NormalizeReward, RecordVideo

from sb3_a2c_variants.envs.vector.pools import AleSource, EnvpoolSource
from sb3_a2c_variants.envs.vector.source import CartPoleSource, Source, SubEnvironments

# Wrappers that go wrong when only some environments are reset, and SB3's counterparts.
_NEED_WHOLE_RESETS = {
    NormalizeObservation: "VecNormalize",
    NormalizeReward: "VecNormalize",
    RecordVideo: "VecVideoRecorder",
}


def split_layers(env: Any) -> tuple[list[VectorWrapper], Source]:
    """The wrappers of ``env``, outermost first, and the source, which is linked in under the innermost."""
    wrappers = []
    while isinstance(env, VectorWrapper) and not isinstance(env, Source) and not _changes_mode(env):
        wrappers.append(env)
        env = env.env
    source = _source_for(env)
    for wrapper in wrappers:
        _check_wrapper(wrapper, source.same_step)
    if wrappers:
        wrappers[-1].env = source
    return wrappers, source


def _changes_mode(wrapper: VectorWrapper) -> bool:
    return wrapper.metadata.get("autoreset_mode") != wrapper.env.metadata.get("autoreset_mode")


def _source_for(env: VectorEnv) -> Source:
    if isinstance(env, Source):  # Adapted once before.
        return env
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return SubEnvironments(env)
    for source in (CartPoleSource, AleSource, EnvpoolSource):
        if source.fits(env):
            return source(env)
    return Source(env)


def _check_wrapper(wrapper: VectorWrapper, same_step: bool) -> None:
    name = type(wrapper).__name__
    if isinstance(wrapper, DictInfoToList):
        raise ValueError(f"Remove {name}: the adapter reads Gymnasium's infos and gives a list itself.")
    if same_step:
        if isinstance(wrapper, VectorObservationWrapper):
            raise ValueError(
                f"In same-step mode {name} leaves an episode's last observation unchanged, so a time limit would "
                'bootstrap from the wrong one. Use autoreset_mode="NextStep".'
            )
        return
    for kind, counterpart in _NEED_WHOLE_RESETS.items():
        if isinstance(wrapper, kind):
            raise ValueError(
                f"{name} cannot reset only the environments that have finished. Remove it and use SB3's "
                f"{counterpart}(VectorEnvAdapter(env), ...)."
            )
