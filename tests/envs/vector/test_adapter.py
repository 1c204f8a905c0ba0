import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.envs import VectorEnvAdapter, is_vector_env

MODES = list(AutoresetMode)
VECTOR = spaces.Box(0, 255, (2,), np.float32)
IMAGE = spaces.Box(0, 255, (8, 8, 1), np.uint8)
SPACES = {
    "box": VECTOR,
    "discrete": spaces.Discrete(50),
    "dict": spaces.Dict({"vector": VECTOR, "image": IMAGE}),
    "tuple": spaces.Tuple((VECTOR, spaces.Discrete(50))),
}


class Dice(gym.Env):
    """Random in everything, with termination, a time limit and both at once."""

    action_space = spaces.Discrete(3)

    def __init__(self, observation_space=VECTOR):
        self.observation_space = cloudpickle.loads(cloudpickle.dumps(observation_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {"start": self.np_random.random(), **(options or {})}

    def step(self, action):
        self.time += 1
        terminated = self.np_random.random() < 0.2
        info = {"nested": {"time": self.time}} | ({"is_success": bool(action)} if terminated else {})
        return self.observation_space.sample(), int(action) + self.time, terminated, self.time == 4, info


def adapted(make, mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, n=3, **kwargs):
    return VectorEnvAdapter(kind([make] * n, autoreset_mode=mode, **kwargs))


def reference(make, n=3):
    return DummyVecEnv([lambda: Monitor(make())] * n)


def trace(env, steps=60, seed=7):
    """All that a run returns. Nothing is read before the end, so an array that is overwritten shows."""
    if seed is not None:
        env.seed(seed)
    start = env.reset()
    actions = np.random.default_rng(0).integers(env.action_space.n, size=(steps, env.num_envs))
    results = [(*env.step(action), list(env.reset_infos)) for action in actions]
    env.close()
    return start, [(*step[:3], [without_clock(info) for info in step[3]], step[4]) for step in results]


def without_clock(info):
    return info | ({"episode": (info["episode"]["r"], info["episode"]["l"])} if "episode" in info else {})


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_steps_as_dummy_vec_env_does(mode, kind, space):
    def make():
        return Dice(SPACES[space])

    start, expected = trace(reference(make))
    ends = {(info["TimeLimit.truncated"], info["nested"]["time"] == 4) for step in expected for info in step[3]}
    assert ends == {(False, False), (False, True), (True, True)}
    np.testing.assert_equal(trace(adapted(make, mode, kind, copy=False)), (start, expected))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("wrap", "space"),
    [
        (VecNormalize, VECTOR),
        (lambda env: VecFrameStack(env, 3), VECTOR),
        (lambda env: VecFrameStack(env, 3), SPACES["dict"]),
        (VecTransposeImage, IMAGE),
        (VecMonitor, VECTOR),
    ],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_sb3_wrappers_see_what_they_would_on_dummy_vec_env(mode, wrap, space):
    def make():
        return Dice(space)

    np.testing.assert_equal(trace(wrap(adapted(make, mode))), trace(wrap(reference(make))))


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_an_environment_may_reuse_its_observation_array(mode, kind):
    class Reusing(gym.ObservationWrapper):
        def observation(self, observation):
            self.buffer = vars(self).get("buffer", np.empty(2, np.float32))
            self.buffer[:] = observation
            return self.buffer

    np.testing.assert_equal(trace(adapted(lambda: Reusing(Dice()), mode, kind)), trace(reference(Dice)))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_gymnasium_wrappers_apply_to_every_observation_and_leave_returns_raw(mode):
    statistics = vector_wrappers.RecordEpisodeStatistics(SyncVectorEnv([Dice] * 3, autoreset_mode=mode))
    env = vector_wrappers.ClipReward(vector_wrappers.TransformObservation(statistics, np.sqrt), 0, 2)

    def make():
        return gym.wrappers.ClipReward(gym.wrappers.TransformObservation(Monitor(Dice()), np.sqrt, None), 0, 2)

    expected = trace(DummyVecEnv([make] * 3))
    np.testing.assert_equal(trace(VectorEnvAdapter(env)), expected)
    returns = [info["episode"][0] for step in expected[1] for info in step[3] if "episode" in info]
    assert list(statistics.return_queue)[-len(returns) :] == returns


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("monitor", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_a_monitor_in_the_sub_environments_has_the_last_word(mode, monitor):
    def make():
        return gym.wrappers.ClipReward(monitor(Dice()), 0, 1)

    np.testing.assert_equal(trace(adapted(make, mode)), trace(DummyVecEnv([make] * 3)))


class Corridor(VectorEnv):
    """A batch that writes into the same arrays. Environment i pays 1 a step and ends after i + 2 steps."""

    single_observation_space = spaces.Box(0, 9, (1,), np.float32)
    single_action_space = spaces.Discrete(2)
    num_envs = 3

    def __init__(self, mode=AutoresetMode.DISABLED, terminates=True, honours_mask=True):
        self.metadata = {"autoreset_mode": mode}
        self.terminates, self.honours_mask = terminates, honours_mask
        self.position, self.pending = np.zeros((3, 1), np.float32), np.zeros(3, bool)

    def reset(self, *, seed=None, options=None):
        mask = options["reset_mask"] if options and self.honours_mask else slice(None)
        self.position[mask], self.pending[mask] = 0, False
        return self.position, {}

    def step(self, actions):
        self.position += 1
        self.position[self.pending] = 0
        rewards, ended = 1 - self.pending, self.position[:, 0] == np.arange(2, 5)
        infos = {"position": self.position[:, 0]}
        if self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP:
            self.pending = ended.copy()
        elif self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            infos = {"final_obs": self.position.copy()}
            self.position[ended] = 0
        return self.position, rewards, ended & self.terminates, ended & (not self.terminates), infos


class Targets(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.targets = self.model.rollout_buffer.returns.copy()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("algorithm", [A2C, A2CVariant])
def test_targets_of_a_known_problem(mode, terminates, algorithm):
    """With V(s) = s and gamma = 1/2, a time limit after n steps bootstraps from n, where a reset would give 0."""
    env = Corridor(mode, terminates)
    env = VectorEnvAdapter(env) if algorithm is A2C else env
    model = algorithm("MlpPolicy", env, gamma=0.5, n_steps=12, learning_rate=0, policy_kwargs={"net_arch": []})
    th.nn.init.ones_(model.policy.value_net.weight)
    callback = Targets()
    model.learn(36, callback)
    for index, length in enumerate([2, 3, 4]):
        discounts = 0.5 ** (length - np.arange(12) % length)
        np.testing.assert_allclose(
            callback.targets[:, index], 2 * (1 - discounts) + (not terminates) * length * discounts
        )
    assert sorted(episode["r"] for episode in model.ep_info_buffer) == [2] * 6 + [3] * 4 + [4] * 3


def test_infos_outlive_the_step_and_act_as_a_list():
    env = VectorEnvAdapter(Corridor())
    env.reset()
    _, rewards, _, infos = env.step([0, 0, 0])
    env.step([0, 0, 0])
    assert rewards.dtype == np.float32
    infos[-1]["note"] = 1
    infos[0] = {}
    row = {"position": 1, "TimeLimit.truncated": False}
    assert list(infos) == infos[:] == infos.copy() == [{}, row, row | {"note": 1}]
    with pytest.raises(IndexError):
        infos[3]


@pytest.mark.filterwarnings("error")
def test_evaluation_reports_raw_returns_without_a_warning(tmp_path):
    def make():
        return VecNormalize(VectorEnvAdapter(vector_wrappers.TransformReward(Corridor(), np.negative)))

    model = A2C("MlpPolicy", make())
    assert evaluate_policy(model, make(), 3, return_episode_rewards=True) == ([2, 3, 4], [2, 3, 4])
    callback = EvalCallback(make(), n_eval_episodes=3, eval_freq=5, verbose=0)
    model.learn(15, callback)
    assert callback.last_mean_reward == 3


@pytest.mark.parametrize("n_envs", [1, 5])
def test_batched_cartpole_follows_the_physics_of_the_single_one(n_envs):
    start, steps = trace(VectorEnvAdapter(gym.make_vec("CartPole-v1", n_envs, max_episode_steps=20)), 200)
    single, lengths, ends = gym.make("CartPole-v1").unwrapped, np.zeros(n_envs), set()
    actions = np.random.default_rng(0).integers(2, size=(200, n_envs))
    for action, (observations, rewards, dones, infos, _) in zip(actions, steps, strict=True):
        lengths += 1
        for index, info in enumerate(infos):
            single.state, single.steps_beyond_terminated = start[index].astype(float), None
            expected, _, terminated, _, _ = single.step(action[index])
            np.testing.assert_allclose(info.get("terminal_observation", observations[index]), expected, atol=1e-5)
            assert (rewards[index], dones[index]) == (1, terminated or lengths[index] == 20)
            if dones[index]:
                assert info["episode"] == (lengths[index], lengths[index])
                assert info["TimeLimit.truncated"] != terminated
                assert np.abs(observations[index]).max() <= 0.05
                ends.add(terminated)
        start, lengths = observations, lengths * ~dones
    assert ends == {True, False}


@pytest.mark.parametrize("form", ["sync", "vector_entry_point"])
def test_a_pickle_goes_on_where_the_original_does(form):
    env = VectorEnvAdapter(vector_wrappers.ClipReward(gym.make_vec("CartPole-v1", 4, form), 0, 0.5))
    env.reset()
    push = np.ones(4, int)
    for _ in range(5):
        env.step(push)
    copy = cloudpickle.loads(cloudpickle.dumps(env))
    for _ in range(30):
        (*expected, expected_infos), (*result, infos) = env.step(push), copy.step(push)
        np.testing.assert_equal(result, expected)
        np.testing.assert_equal(list(map(without_clock, infos)), list(map(without_clock, expected_infos)))


@pytest.mark.parametrize("form", ["sync", "vector_entry_point"])
def test_a_checkpoint_resumes_exactly(form, tmp_path):
    def make():
        return VecNormalize(VectorEnvAdapter(gym.make_vec("CartPole-v1", 4, form)))

    model = A2CVariant("MlpPolicy", make(), seed=0).learn(200)
    model.save_checkpoint(tmp_path / "run.zip")
    model.learn(400, reset_num_timesteps=False)
    resumed = A2CVariant.load_checkpoint(tmp_path / "run.zip", make()).learn(400, reset_num_timesteps=False)
    np.testing.assert_array_equal(resumed.policy.parameters_to_vector(), model.policy.parameters_to_vector())
    assert [episode["r"] for episode in resumed.ep_info_buffer] == [episode["r"] for episode in model.ep_info_buffer]


def test_an_environment_can_be_adapted_twice():
    env = vector_wrappers.ClipAction(gym.make_vec("Pendulum-v1", 2, max_episode_steps=2))
    VectorEnvAdapter(env)
    adapter = VectorEnvAdapter(env)
    assert adapter.vector_env is env
    adapter.reset()
    (_, first, _, _), (_, second, _, infos) = adapter.step(np.zeros((2, 1))), adapter.step(np.zeros((2, 1)))
    assert infos[1]["episode"]["r"] == pytest.approx(first[1] + second[1])


def test_seeds_and_options_hold_for_one_reset():
    env = adapted(Dice)
    env.seed(3)
    env.set_options({"level": 2})
    first = env.reset()
    assert [info["level"] for info in env.reset_infos] == [2, 2, 2]
    assert (env.reset() != first).all() and "level" not in env.reset_infos[0]
    env.set_options([{"level": 1}, {"level": 2}, {}])
    with pytest.raises(ValueError, match="one set of reset options"):
        env.reset()


def test_only_vector_environments_are_taken():
    assert is_vector_env(Corridor())
    for env in (Dice(), reference(Dice), "CartPole-v1"):
        assert not is_vector_env(env)
        with pytest.raises(TypeError, match="Expected a Gymnasium VectorEnv"):
            VectorEnvAdapter(env)


class Undeclared(Corridor):
    def __init__(self):
        """Keeps the metadata of VectorEnv, as ale-py leaves it."""


class ForgetsTheMask(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class WindyCartPole(gym.envs.classic_control.cartpole.CartPoleVectorEnv):
    def reset(self, **kwargs):
        self.wind = np.zeros(self.num_envs)
        return super().reset(**kwargs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Corridor(honours_mask=False), "did not select.*SameStep"),
        (lambda: Corridor(AutoresetMode.NEXT_STEP, honours_mask=False), "did not select"),
        (lambda: ForgetsTheMask(SyncVectorEnv([Dice] * 2)), "did not select"),
        (lambda: WindyCartPole(2), "did not select"),
        (Undeclared, "does not say how it resets"),
        (lambda: AsyncVectorEnv([Dice], shared_memory=False), "Keep shared_memory=True"),
        (lambda: vector_wrappers.NormalizeObservation(SyncVectorEnv([Dice])), "use SB3's VecNormalize"),
        (lambda: vector_wrappers.NormalizeReward(SyncVectorEnv([Dice])), "use SB3's VecNormalize"),
        (lambda: vector_wrappers.DictInfoToList(SyncVectorEnv([Dice])), "Remove DictInfoToList"),
    ],
)
def test_refusals_name_the_form_that_works(make, message, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.SAME_STEP)
    env = make()
    with pytest.raises(ValueError, match=message):
        VectorEnvAdapter(env)
    env.close()


def test_a_patched_reset_of_batched_cartpole_is_not_skipped(monkeypatch):
    env = gym.make_vec("CartPole-v1", 2)
    reset = type(env).reset
    monkeypatch.setattr(type(env), "reset", lambda self, **kwargs: (2 * reset(self, **kwargs)[0], {}))
    with pytest.raises(ValueError, match="did not select"):
        VectorEnvAdapter(env)


def test_an_ignored_mask_is_also_caught_while_running():
    env = VectorEnvAdapter(Corridor())
    env.vector_env.honours_mask = False
    with pytest.raises(ValueError, match="did not select"):
        trace(env)


def test_same_step_needs_the_last_observation():
    class Dropping(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    with pytest.raises(ValueError, match="final_obs"):
        trace(VectorEnvAdapter(Dropping(Corridor(AutoresetMode.SAME_STEP))))
