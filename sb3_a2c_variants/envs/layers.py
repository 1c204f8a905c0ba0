"""Walking down a stack of ``VecEnv`` wrappers."""

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def layers(env: VecEnv) -> list[VecEnv]:
    """
    ``env`` and each ``VecEnv`` under it, outermost first.

    Unlike ``env.unwrapped``, it stops at a wrapper around another library's object, such as an envpool pool.
    """
    inner = vars(env).get("venv") if isinstance(env, VecEnvWrapper) else None
    return [env, *layers(inner)] if isinstance(inner, VecEnv) else [env]
