"""The engines, and the choice between them."""

from collections.abc import Callable
from functools import partial

from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.engines.base import Engine
from sb3_a2c_variants.engines.distributions import distribution_of
from sb3_a2c_variants.engines.numba.engine import NumbaEngine, why_not_numba
from sb3_a2c_variants.engines.torch.engine import CustomPolicyEngine, TorchEngine
from sb3_a2c_variants.engines.torch.recurrent import RecurrentEngine

__all__ = ["Engine", "choose_engine"]

# The methods that the engines do the work of.
BYPASSED = (
    "forward",
    "evaluate_actions",
    "get_distribution",
    "_get_action_dist_from_latent",
    "_predict",
    "predict",
    "obs_to_tensor",
    "reset_noise",
    "unscale_action",
)
BYPASSED_IF_RECURRENT = ("predict_values", "_process_sequence")


def choose_engine(policy: ActorCriticPolicy, wanted: str, masking: bool) -> tuple[Callable[[], Engine], str | None]:
    """
    :param wanted: The model's ``engine`` argument.
    :return: A function that builds the engine and, if ``"auto"`` did not choose Numba, the reason.
    """
    recurrent = isinstance(policy, RecurrentActorCriticPolicy)
    distribution = distribution_of(policy)
    custom = _why_custom(policy, recurrent) if distribution else "it has its own action distribution"
    reason = None if wanted == "torch" else why_not_numba(policy) or custom
    if wanted == "numba" and reason:
        raise ValueError(f"engine='numba' cannot run this policy: {reason}. Use engine='auto' or engine='torch'.")
    if custom or not distribution:
        if recurrent or masking:
            raise ValueError(
                f"{'Recurrent policies' if recurrent else 'Action masks'} need SB3's own way from the networks to an "
                f"action, but {custom}. Put your changes in a features extractor or an mlp_extractor instead."
            )
        return partial(CustomPolicyEngine, policy), reason
    if wanted != "torch" and not reason:
        return partial(NumbaEngine, policy, distribution), None
    return partial(RecurrentEngine if recurrent else TorchEngine, policy, distribution), reason


def _why_custom(policy: ActorCriticPolicy, recurrent: bool) -> str | None:
    stock = RecurrentActorCriticPolicy if recurrent else ActorCriticPolicy
    if name := overridden(policy, stock, *BYPASSED, *(BYPASSED_IF_RECURRENT if recurrent else ())):
        return f"it has its own {name}()"
    if policy._forward_hooks or policy._forward_pre_hooks:
        return "it has a hook on forward()"
    return None
