"""Every variant, engine and space against the plain autograd reference."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from tests.reference import assert_trains_as_the_reference
from tests.toy_envs import ACTION_SPACES, OBSERVATION_SPACES, UNIT_BOX, diaries

VARIANTS = {
    "stock": {},
    "reinforce": {"full_episodes": True, "baseline": False},
    "reinforce_with_baseline": {"full_episodes": True},
    "one_step": {"bootstrap_steps": 1},
    "two_step": {"bootstrap_steps": 2},
    "gae": {"gae_lambda": 0.7},
    "residual_gradient": {"bootstrap_steps": 1, "stop_gradient": False},
    "critic_rate": {"critic_learning_rate": lambda remaining: 0.01 * remaining, "learning_rate": 0.002},
    "entropy": {"ent_coef": lambda remaining: 0.5 * remaining + 0.1, "normalize_advantage": True},
}
EVERYTHING = {"bootstrap_steps": 2, "gae_lambda": 0.8, "stop_gradient": False, "ent_coef": 0.2, "baseline": False}


@pytest.mark.parametrize("actions", [*ACTION_SPACES, "gsde"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_and_action_space(engine, variant, actions):
    env = diaries(4, actions="box" if actions == "gsde" else actions)
    model = assert_trains_as_the_reference(env, engine=engine, use_sde=actions == "gsde", **VARIANTS[variant])
    assert model.engine_name == engine
    ends = {(each.terminated, each.truncated) for diary in env.get_attr("transitions") for each in diary}
    assert len(ends) == 4


def test_the_default_network_after_many_updates(engine):
    settings = EVERYTHING | {"policy_kwargs": {"net_arch": [64, 64]}}
    assert_trains_as_the_reference(diaries(2, time_limit=7), steps=400, engine=engine, **settings)


@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_each_observation_space(engine, observations):
    assert_trains_as_the_reference(diaries(observations=observations), engine=engine, **EVERYTHING)


@pytest.mark.parametrize(
    "options",
    [{"full_std": False}, {"use_expln": True, "log_std_init": 0.001}, {"squash_output": True, "log_std_init": -2}],
    ids=lambda options: next(iter(options)),
)
def test_each_option_of_gsde(engine, options):
    env = diaries(actions=UNIT_BOX if "squash_output" in options else "box")
    assert_trains_as_the_reference(
        env, engine=engine, use_sde=True, sde_sample_freq=2, policy_kwargs=options, **EVERYTHING
    )


@pytest.mark.parametrize("seed", range(50))
def test_random_shapes_episode_ends_and_mixes(engine, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    actions, n_steps, full_episodes = pick(*ACTION_SPACES), pick(1, 2, 5, 9), pick(False, False, True)
    observations, activation = pick(*OBSERVATION_SPACES), pick(th.nn.Tanh, th.nn.ReLU, th.nn.SiLU)
    # Where all features are zero, gSDE's deviation is 0.001, and rounding errors grow from update to update.
    use_sde = actions == "box" and observations not in ("multi_binary", "integers") and activation is th.nn.Tanh
    env = diaries(
        pick(1, 2, 5),
        observations=observations,
        actions=actions,
        time_limit=pick(1, 2, 6, 12 if full_episodes else None),
        end_chance=pick(0.0, 0.1, 0.5, 1.0),
    )
    assert_trains_as_the_reference(
        env,
        steps=18,
        engine=engine,
        seed=seed,
        n_steps=n_steps,
        full_episodes=full_episodes,
        bootstrap_steps=pick(None, int(rng.integers(1, 15 if full_episodes else n_steps + 1))),
        gamma=pick(0.0, 0.9, 1.0),
        gae_lambda=pick(0.0, 0.6, 1.0),
        baseline=pick(True, False),
        stop_gradient=pick(True, False),
        normalize_advantage=pick(True, False),
        ent_coef=pick(0.0, 0.3),
        vf_coef=pick(0.5, 2.0),
        max_grad_norm=pick(0.5, np.inf),
        critic_learning_rate=pick(None, 0.0, 0.005),
        use_masking=actions != "box" and pick(True, False),
        use_sde=use_sde,
        policy_kwargs={
            "net_arch": pick([], [5], [7, 3, 4], {"pi": [4], "vf": []}, {"pi": [], "vf": [3, 9]}),
            "activation_fn": activation,
            "share_features_extractor": pick(True, False),
            "optimizer_class": pick(th.optim.RMSprop, RMSpropTFLike, th.optim.Adam),
            # A gradient can be exactly zero here, and a small eps would blow its rounding error up to a step.
            "optimizer_kwargs": {"eps": 1e-2, "weight_decay": pick(0, 0.01)},
        },
    )


@pytest.mark.parametrize("baseline", [True, False])
def test_advantages_divided_by_their_running_deviation(engine, baseline):
    assert_trains_as_the_reference(diaries(), normalize_advantage="running", baseline=baseline, engine=engine)
