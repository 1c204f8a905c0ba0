"""Stock A2C as a reference: it is made to take the actions that ours took, in an environment with the same seed."""

from copy import deepcopy

import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback

from sb3_a2c_variants import A2CVariant
from tests.reference import assert_same_training
from tests.toy_envs import diaries


class Hooks(BaseCallback):
    """Calls each function, with itself, at the event that it is named after."""

    def __init__(self, **functions):
        super().__init__()
        self.functions = functions

    def _at(self, event):
        return self.functions[event](self) if event in self.functions else None

    def _on_training_start(self):
        self._at("training_start")

    def _on_rollout_start(self):
        self._at("rollout_start")

    def _on_step(self):
        return self._at("step") is not False

    def _on_rollout_end(self):
        self._at("rollout_end")

    def _on_training_end(self):
        self._at("training_end")


def weights_of(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


def assert_trains_as_stock(
    make_env=diaries, policy="MlpPolicy", calls=(90,), hooks=(), ours=A2CVariant, theirs=A2C, only_ours=(), **settings
):
    """
    Train both with one ``learn()`` for each of ``calls``, compare their weights and logs, and return both.

    :param hooks: The arguments of a :class:`Hooks` for each.
    """
    settings = {"seed": 0, "device": "cpu"} | settings
    taken = []
    model = ours(policy, make_env(), **deepcopy(settings), **dict(only_ours))
    note = Hooks(step=lambda self: taken.append(th.tensor(self.locals["actions"])))
    for steps in calls:
        model.learn(steps, [note, Hooks(**dict(hooks))], reset_num_timesteps=False)

    stock = theirs(policy, make_env(), **deepcopy(settings))
    first_weights = {name: weight.detach().clone() for name, weight in stock.policy.named_parameters()}
    stock.policy.action_dist.sample = lambda: (actions := taken.pop(0)).flatten(min(actions.ndim - 1, 1))
    for steps in calls:
        stock.learn(steps, Hooks(**dict(hooks)), reset_num_timesteps=False)

    assert not taken and model.num_timesteps == stock.num_timesteps
    assert_same_training(model.policy, model.policy.optimizer, stock.policy, stock.policy.optimizer, first_weights)
    logged = {key: model.logger.name_to_value.get(key) for key in stock.logger.name_to_value}
    assert logged == pytest.approx(dict(stock.logger.name_to_value), rel=2e-3, abs=1e-4)
    assert stock.logger.name_to_excluded.items() <= model.logger.name_to_excluded.items()
    assert [each["l"] for each in model.ep_info_buffer] == [each["l"] for each in stock.ep_info_buffer]
    return model, stock
