"""With stock's arguments, environments, policies and subclasses, ours trains the weights that stock trains."""

import inspect
from functools import partial

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecCheckNan, VecFrameStack, VecMonitor, VecNormalize
from torch import nn

from sb3_a2c_variants import A2CVariant
from tests.stock import assert_trains_as_stock
from tests.toy_envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, UNIT_BOX, Diary, diaries


def test_stocks_arguments_come_first_with_their_defaults():
    ours, stock = (
        [(name, each.default) for name, each in inspect.signature(kind).parameters.items()]
        for kind in (A2CVariant, A2C)
    )
    assert ours[: len(stock)] == stock


def test_the_defaults_on_cartpole_over_several_calls(engine):
    make_env = partial(make_vec_env, "CartPole-v1", 2, env_kwargs={"max_episode_steps": 20})
    assert_trains_as_stock(make_env, calls=(400, 13, 200), only_ours={"engine": engine})


@pytest.mark.parametrize("actions", [*ACTION_SPACES, UNIT_BOX, spaces.Box(-1, 1, (2, 2))], ids=str)
def test_each_action_space(engine, actions):
    assert_trains_as_stock(partial(diaries, actions=actions), ent_coef=0.1, only_ours={"engine": engine})


@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_each_observation_space(engine, observations):
    policy = "MultiInputPolicy" if observations == "dict" else "MlpPolicy"
    assert_trains_as_stock(partial(diaries, observations=observations), policy, (45,), only_ours={"engine": engine})


@pytest.mark.parametrize(
    ("policy", "observations", "engine_name"),
    [
        ("CnnPolicy", IMAGE, "torch"),
        ("CnnPolicy", spaces.Box(0, 255, (36, 36, 3), "uint8"), "torch"),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=UNIT_BOX), "torch"),
        ("MlpPolicy", IMAGE, "numba"),
    ],
)
def test_images(policy, observations, engine_name):
    settings = {"learning_rate": 1e-4, "rms_prop_eps": 1e-3}  # A ReLU that rounding flips must not count for much.
    model, _ = assert_trains_as_stock(partial(diaries, observations=observations), policy, (45,), **settings)
    assert model.engine_name == engine_name


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rms_prop": False},
        {"rms_prop_eps": 0.01, "max_grad_norm": 100, "vf_coef": 0.1},
        {"n_steps": 2, "gamma": 0.8, "gae_lambda": 0.5, "normalize_advantage": True},
        {"learning_rate": lambda remaining: 0.002 * remaining + 0.001},
        {"policy_kwargs": {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_stocks_settings(engine, settings):
    assert_trains_as_stock(only_ours={"engine": engine}, **settings)


def test_gsde(engine):
    make_env = partial(diaries, actions=UNIT_BOX)
    assert_trains_as_stock(make_env, use_sde=True, sde_sample_freq=2, ent_coef=0.1, only_ours={"engine": engine})


@pytest.mark.parametrize(
    "wrap",
    [
        VecNormalize,
        partial(VecNormalize, norm_obs=False),
        partial(VecFrameStack, n_stack=3),
        lambda env: VecFrameStack(VecNormalize(VecCheckNan(env)), 2),
    ],
)
def test_wrappers(engine, wrap):
    assert_trains_as_stock(lambda: wrap(diaries()), only_ours={"engine": engine})


def test_environments_in_processes():
    models = assert_trains_as_stock(lambda: VecMonitor(SubprocVecEnv([Diary] * 2, start_method="fork")))
    for model in models:
        model.env.close()


class Normed(BaseFeaturesExtractor):
    """Batch norm behaves differently in acting and in training."""

    def __init__(self, space):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


class Scaled(ActorCriticPolicy):
    def extract_features(self, obs, features_extractor=None):
        return super().extract_features(3 * obs, features_extractor)

    def predict_values(self, obs):
        return super().predict_values(3 * obs)


class OwnEvaluation(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_probs, _ = super().evaluate_actions(obs, actions)
        return values, 2 * log_probs, None


class Tempered(CategoricalDistribution):
    def proba_distribution(self, action_logits):
        return super().proba_distribution(5 * action_logits)


class OwnDistribution(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = Tempered(self.action_space.n)
        super()._build(lr_schedule)


class SharedTrunk(nn.Module):
    latent_dim_pi = latent_dim_vf = 5

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)

    def forward(self, features):
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features):
        return self.layer(features).sin()

    def forward_critic(self, features):
        return self.layer(features).cos()


class OwnTrunk(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = SharedTrunk()


@pytest.mark.parametrize("policy", [Scaled, OwnEvaluation, OwnDistribution, OwnTrunk])
def test_custom_policies(policy):
    model, _ = assert_trains_as_stock(policy=policy, ent_coef=0.1)
    assert model.engine_name == "torch"


@pytest.mark.parametrize("shared", [True, False])
def test_a_custom_extractor(shared):
    policy_kwargs = {"features_extractor_class": Normed, "share_features_extractor": shared}
    model, stock = assert_trains_as_stock(policy_kwargs=policy_kwargs)
    th.testing.assert_close(dict(model.policy.named_buffers()), dict(stock.policy.named_buffers()))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (th.optim.SGD, {"momentum": 0.9}),
        (th.optim.AdamW, {"eps": 1e-5}),
        (th.optim.Adam, {"amsgrad": True, "eps": 1e-5}),
        (th.optim.RMSprop, {"momentum": 0.5, "centered": True, "eps": 1e-5}),
    ],
)
def test_other_optimizers(optimizer, options):
    model, _ = assert_trains_as_stock(policy_kwargs={"optimizer_class": optimizer, "optimizer_kwargs": options})
    assert model.engine_name == "torch"


class StockTrain(A2CVariant):
    train = A2C.train


class StockCollection(A2CVariant):
    collect_rollouts = OnPolicyAlgorithm.collect_rollouts


class StockBoth(StockTrain, StockCollection):
    pass


@pytest.mark.parametrize("subclass", [StockTrain, StockCollection, StockBoth])
@pytest.mark.parametrize(("observations", "actions"), [("vector", "discrete"), ("dict", "box")])
def test_subclasses_with_stocks_own_methods(engine, subclass, observations, actions):
    assert_trains_as_stock(
        partial(diaries, observations=observations, actions=actions),
        "MultiInputPolicy" if observations == "dict" else "MlpPolicy",
        ours=subclass,
        only_ours={"engine": engine},
        ent_coef=0.1,
    )


@pytest.mark.parametrize("setting", [{"stop_gradient": False}, {"full_episodes": True}, {"use_masking": True}], ids=str)
def test_a_setting_that_stocks_collection_would_ignore_is_refused(setting):
    with pytest.raises(ValueError, match=rf"{next(iter(setting))}.*collect_rollouts"):
        StockCollection("MlpPolicy", diaries(), **setting).learn(30)
