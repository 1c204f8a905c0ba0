"""Users' own rollout buffers."""

from functools import partial

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.buffer import VariantBuffer
from tests.stock import Hooks, assert_trains_as_stock, weights_of
from tests.toy_envs import diaries


class Clipping:
    def __init__(self, *args, limit=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.limit = limit

    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values, dones)
        self.advantages = np.clip(self.advantages, -self.limit, self.limit)


class Myopic:
    def compute_returns_and_advantage(self, last_values, dones):
        self.returns = self.rewards + last_values.cpu().numpy().flatten() * ~dones
        self.advantages = self.returns - self.values


class Counting:
    def reset(self):
        self.bonuses = np.zeros(self.buffer_size)
        super().reset()

    def add(self, obs, action, reward, episode_start, value, log_prob):
        self.bonuses[self.pos] = episode_start.sum() + log_prob.sum().item() + value.mean().item()
        super().add(obs, action, reward + self.bonuses.sum(), episode_start, value, log_prob)


class Doubling:
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(returns=2 * samples.returns, old_values=2 * samples.old_values)


class Negating:
    def get(self, batch_size=None):
        for samples in super().get(batch_size):
            yield samples._replace(advantages=-samples.advantages)


def buffer_class(mixin, base=RolloutBuffer, **attributes):
    return type(f"{mixin.__name__}Buffer", (mixin, base), attributes)


@pytest.mark.parametrize("base", [RolloutBuffer, DictRolloutBuffer])
@pytest.mark.parametrize("mixin", [Clipping, Myopic, Counting, Doubling, Negating])
def test_a_buffer_written_for_stock_trains_as_in_stock(engine, mixin, base):
    assert_trains_as_stock(
        partial(diaries, observations="vector" if base is RolloutBuffer else "dict"),
        "MlpPolicy" if base is RolloutBuffer else "MultiInputPolicy",
        (45,),
        rollout_buffer_class=buffer_class(mixin, base),
        rollout_buffer_kwargs={"limit": 0.2} if mixin is Clipping else None,
        only_ours={"engine": engine},
    )


def test_a_callback_may_sample_a_buffer_with_its_own_get():
    hooks = {"rollout_end": lambda self: list(self.model.rollout_buffer.get(4))}
    assert_trains_as_stock(hooks=hooks, rollout_buffer_class=buffer_class(Negating))


@pytest.mark.parametrize("buffer", [None, buffer_class(Doubling), buffer_class(Negating)])
def test_a_subclass_may_train_twice_on_a_rollout(buffer):
    def twice(algorithm):
        return type("Twice", (algorithm,), {"train": lambda self: [algorithm.train(self) for _ in range(2)]})

    assert_trains_as_stock(ours=twice(A2CVariant), theirs=twice(A2C), rollout_buffer_class=buffer)


@pytest.mark.parametrize(
    ("mixin", "setting"),
    [
        (Myopic, {"bootstrap_steps": 2}),
        (Myopic, {"stop_gradient": False}),
        (Counting, {"full_episodes": True}),
        (Counting, {"stop_gradient": False}),
        (Doubling, {"use_masking": True}),
        (Negating, {"full_episodes": True}),
    ],
    ids=str,
)
def test_a_setting_that_the_buffer_cannot_honour_is_refused(mixin, setting):
    ((name, value),) = setting.items()
    message = f"{name}={value} cannot be honoured by {mixin.__name__}Buffer"
    with pytest.raises(ValueError, match=message):
        A2CVariant("MlpPolicy", diaries(), rollout_buffer_class=buffer_class(mixin), **setting)
    model = A2CVariant("MlpPolicy", diaries(), rollout_buffer_class=buffer_class(mixin))
    with pytest.raises(ValueError, match=message):
        model.learn(15, Hooks(step=lambda _: setattr(model, name, value)))


@pytest.mark.parametrize("observations", ["vector", "dict"])
def test_an_estimator_may_build_on_the_variants_that_it_honours(observations):
    def trained(**settings):
        policy = "MultiInputPolicy" if observations == "dict" else "MlpPolicy"
        variant = {"bootstrap_steps": 2, "full_episodes": True, "seed": 0}
        return weights_of(A2CVariant(policy, diaries(observations=observations), **variant, **settings).learn(45))

    own = buffer_class(Clipping, VariantBuffer, honours={"bootstrap_steps"})
    assert trained(rollout_buffer_class=own, rollout_buffer_kwargs={"limit": np.inf}).equal(trained())
    assert not trained(rollout_buffer_class=own).equal(trained())


def test_a_buffer_that_is_not_a_rollout_buffer_is_refused():
    with pytest.raises(ValueError, match="subclass of SB3's RolloutBuffer"):
        A2CVariant("MlpPolicy", diaries(), rollout_buffer_class=ReplayBuffer)


def test_a_get_that_splits_the_rollout_is_refused():
    class Halving(RolloutBuffer):
        def get(self, batch_size=None):
            return super().get(8)

    with pytest.raises(ValueError, match="whole rollout as one batch"):
        A2CVariant("MlpPolicy", diaries(), rollout_buffer_class=Halving).learn(15)


def test_an_integer_box_keeps_its_normalised_values():
    model, seen = A2CVariant("MlpPolicy", VecNormalize(diaries(observations="integers"))), []
    model.learn(15, Hooks(step=lambda self: seen.append(self.locals["obs_tensor"].numpy())))
    assert (model.rollout_buffer.observations == seen).all() and (np.round(seen) != seen).any()


def test_a_replaced_buffer_is_refused_with_the_remedy():
    model = A2CVariant("MlpPolicy", diaries())
    model.rollout_buffer = RolloutBuffer(8, model.observation_space, model.action_space, n_envs=3)
    with pytest.raises(ValueError, match=r"set model\.n_steps alone"):
        model.learn(24)


@pytest.mark.parametrize("policy", ["MultiInputPolicy", "MultiInputLstmPolicy"])
def test_sampling_the_buffer_in_a_callback_changes_nothing(policy):
    def trained(callback=None):
        variant = {"stop_gradient": False, "use_masking": True, "full_episodes": True, "seed": 0}
        return weights_of(A2CVariant(policy, diaries(observations="dict"), **variant).learn(30, callback))

    assert trained(Hooks(rollout_end=lambda self: list(self.model.rollout_buffer.get(4)))).equal(trained())
