"""The GPU's engine. Without a GPU it runs on the CPU."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.a3c import supervisor
from sb3_a2c_variants.a3c.history import OnDevice, serialized
from sb3_a2c_variants.a3c.patches import LostEdit
from sb3_a2c_variants.common.spaces import map_parts
from sb3_a2c_variants.engines import base, selector
from sb3_a2c_variants.engines import optimizer as optimizers
from sb3_a2c_variants.engines.torch.gpu import engine as gpu
from sb3_a2c_variants.engines.torch.gpu import transfers
from tests.a3c.test_updates import SAME_UPDATES
from tests.engines import test_selector as changes
from tests.long_runs import NORMALIZERS, At, learned
from tests.reference import assert_trains_as_the_reference
from tests.stock import Hooks, assert_trains_as_stock, weights_of
from tests.test_reference import EVERYTHING
from tests.toy_envs import ACTION_SPACES, IMAGE, UNIT_BOX, Diary, diaries

NEEDS_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def on(request, monkeypatch):
    """The settings of a model that runs on the GPU's engine."""
    if request.param == "cpu":
        monkeypatch.setattr(selector, "TorchEngine", gpu.GpuEngine)
        monkeypatch.setattr(selector, "RecurrentEngine", gpu.RecurrentGpuEngine)
    with th.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield {"device": request.param, "engine": "torch"}


@pytest.mark.parametrize("actions", [*ACTION_SPACES, "gsde"])
def test_each_action_space(on, actions):
    env = diaries(observations="dict", actions="box" if actions == "gsde" else actions, time_limit=99)
    assert_trains_as_the_reference(env, use_sde=actions == "gsde", ent_coef=0.1, critic_learning_rate=0.01, **on)


@pytest.mark.parametrize("settings", [EVERYTHING, {"full_episodes": True}], ids=["bootstraps", "full episodes"])
def test_batches_whose_size_changes(on, settings):
    assert_trains_as_the_reference(diaries(), **settings, **on)


@pytest.mark.parametrize("policy", ["MultiInputPolicy", "MultiInputLstmPolicy"])
def test_images_and_memory(on, policy):
    env = diaries(2, observations=spaces.Dict(image=IMAGE, vector=UNIT_BOX))
    policy_kwargs = {"optimizer_class": th.optim.SGD} | ({"lstm_hidden_size": 4} if "Lstm" in policy else {})
    assert_trains_as_the_reference(env, policy, 20, policy_kwargs=policy_kwargs, learning_rate=0.01, **on)


def test_the_normalizers(on):
    expected, found = (
        A2CVariant("MlpPolicy", diaries(actions=UNIT_BOX), seed=0, **NORMALIZERS, **each).learn(120)
        for each in ({"device": "cpu"}, on)
    )
    np.testing.assert_allclose(learned(found), learned(expected), atol=2e-5)


@pytest.mark.parametrize("optimizer", [th.optim.RMSprop, RMSpropTFLike, th.optim.Adam])
def test_each_optimizer(on, optimizer):
    policy_kwargs = {"optimizer_class": optimizer, "optimizer_kwargs": {"weight_decay": 0.01}}
    settings = {"policy_kwargs": policy_kwargs, "learning_rate": 0.003, "critic_learning_rate": 0.01}
    assert_trains_as_the_reference(diaries(), **settings, **on)


def test_adam_counts_the_steps_of_a_thawed_weight_apart(on):
    def freeze_for_a_while(self):
        self.model.policy.value_net.requires_grad_(not 15 <= self.num_timesteps < 45)

    assert_trains_as_stock(hooks={"rollout_start": freeze_for_a_while}, use_rms_prop=False, **as_stock(on))


def test_a_gradient_that_is_not_finite_changes_nothing(on):
    model = A2CVariant("MlpPolicy", diaries(), **on).learn(60)
    before = learned(model)
    with pytest.raises(FloatingPointError, match="gradient"):
        model.learn(15, Hooks(rollout_end=lambda self: self.model.rollout_buffer.returns.fill(np.inf)))
    np.testing.assert_array_equal(learned(model), before)


# What a user may change under the engine


def as_stock(on):
    return {"device": on["device"], "only_ours": {"engine": "torch"}}


@pytest.mark.parametrize("change", [*changes.FOR_TORCH, *changes.FOR_NUMBA])
def test_a_change_in_mid_rollout_trains_as_in_stock(on, change):
    hooks = {"step": lambda self: change(self.model.policy) if self.num_timesteps == 66 else None}
    policy_kwargs = {"net_arch": [6, 6]}
    assert_trains_as_stock(calls=(135,), hooks=hooks, ent_coef=0.1, policy_kwargs=policy_kwargs, **as_stock(on))


def edit_one_number(self):
    self.model.rollout_buffer.observations[-1, -1, -1] += 5


def edit_what_was_acted_on(self):
    self.model._last_obs *= 2


@pytest.mark.parametrize("hooks", [{"rollout_end": edit_one_number}, {"step": edit_what_was_acted_on}])
def test_an_edit_of_the_observations_is_learnt_from(on, hooks):
    assert_trains_as_stock(hooks=hooks, **as_stock(on))


def test_the_rollouts_length_may_change(on):
    def trained(**settings):
        model = A2CVariant("MlpPolicy", diaries(), seed=0, **settings)
        for model.n_steps in (5, 7, 2):
            model.learn(15 * model.n_steps)
        return learned(model)

    np.testing.assert_allclose(trained(**on), trained(device="cpu"), atol=2e-5)


# Transfers


@pytest.mark.parametrize("observations", [IMAGE, spaces.Dict(image=IMAGE, vector=UNIT_BOX)], ids=["image", "dict"])
def test_a_step_is_sent_once_and_one_array_comes_back(on, monkeypatch, observations):
    env = diaries(2, observations=observations, time_limit=99)
    model = A2CVariant("CnnPolicy" if observations is IMAGE else "MultiInputPolicy", env, **on).learn(40)
    sent, fetched, send, fetch = [], [], transfers.Mirror._send, gpu.fetch
    monkeypatch.setattr(transfers.Mirror, "_send", lambda *each: sent.append(each[1].nbytes) or send(*each))
    monkeypatch.setattr(gpu, "fetch", lambda flat, shapes: fetched.append(len(flat)) or fetch(flat, shapes))
    model.learn(10, Hooks(), reset_num_timesteps=False)
    sizes = []
    map_parts(lambda rows: sizes.append(rows[0].nbytes), model.rollout_buffer.observations)
    assert sent == 5 * sizes
    assert fetched == 5 * [2 * (4 + 1)]  # Four logits and a value for each row.


# A3C


@pytest.fixture
def on_device(on, monkeypatch):
    """On the CPU too, A3C's state is treated as if it lay on a GPU."""
    if on["device"] == "cpu":
        monkeypatch.setattr(base, "why_not_fused", lambda policy: "it stands in for a GPU")
        monkeypatch.setattr(optimizers, "_as_array", optimizers.DeviceArray)
        monkeypatch.setattr(supervisor, "History", OnDevice)
    return on


@pytest.mark.parametrize("callback", [None, Hooks()], ids=["alone", "with a callback"])
@pytest.mark.parametrize("name", ["default", "adagrad", "lstm"])
def test_one_thread_makes_the_updates_of_a2c(on_device, name, callback):
    make_env, settings = SAME_UPDATES[name]
    settings = {"policy": "MlpPolicy", "seed": 0} | settings | on_device
    with A3C(env=make_env(), n_workers=1, **settings) as model:
        found = learned(model.learn(90, callback))
    np.testing.assert_allclose(found, learned(A2CVariant(env=make_env(), **settings).learn(90)), rtol=1e-5, atol=1e-6)


def test_a_callback_is_shown_the_weights_of_its_own_step(on_device):
    def seen_by_a_callback(model):
        seen = []
        model.learn(90, Hooks(rollout_start=lambda self: seen.append(weights_of(self.model))))
        return seen

    with A3C("MlpPolicy", diaries(), n_workers=1, seed=0, **on_device) as model:
        expected = seen_by_a_callback(A2CVariant("MlpPolicy", diaries(), seed=0, **on_device))
        th.testing.assert_close(seen_by_a_callback(model), expected)


def test_a_callbacks_edit_of_the_weights_is_refused(on_device):
    with A3C("MlpPolicy", Diary, n_workers=2, **on_device) as model, pytest.raises(LostEdit):
        model.learn(200, At(50, lambda model: model.policy.value_net.bias.data.add_(1)))


def test_a_pickled_state_holds_arrays_and_loads(on_device):
    trained, new = (A2CVariant("MlpPolicy", diaries(), **on_device) for _ in range(2))
    head, *arrays = serialized(trained.learn(30).engines.current().optimizer.state_dict())
    assert b"torch" not in bytes(head)
    new.engines.current().optimizer.load_state_dict(pickle.loads(head, buffers=arrays))
    np.testing.assert_array_equal(learned(new), learned(trained))
