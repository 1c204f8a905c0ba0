import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import flatdim, flatten
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformObservation
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.envs import VectorEnvAdapter, is_vector_env
from tests.envs.vector.test_adapter import trace

envpool = pytest.importorskip("envpool")
AtariVectorEnv = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:Unless it was given reward_clipping")


def episodes(steps, index=0):
    return [infos[index]["episode"] for _, _, _, infos, _ in steps if "episode" in infos[index]]


def test_pools_are_recognised_without_importing_their_packages():
    assert is_vector_env(envpool.make_gymnasium("CartPole-v1"))
    code = "import sys, sb3_a2c_variants.envs; assert 'envpool' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("wrap", [lambda env: env, RecordEpisodeStatistics])
def test_envpool_gives_what_each_environment_would_alone(wrap):
    settings = {"task_id": "CartPole-v1", "max_episode_steps": 18}
    start, steps = trace(VectorEnvAdapter(wrap(envpool.make_gymnasium(num_envs=4, **settings))), 120, seed=7)
    actions, ends = np.random.default_rng(0).integers(2, size=(120, 4)), set()
    for index in range(4):
        alone = envpool.make_gymnasium(seed=7 + index, **settings)
        np.testing.assert_equal(start[index], alone.reset()[0][0])
        for action, (observations, rewards, dones, infos, _) in zip(actions[:, [index]], steps, strict=True):
            [expected], [reward], [terminated], [truncated], info = alone.step(action)
            assert (rewards[index], dones[index]) == (reward, terminated or truncated)
            if dones[index]:
                np.testing.assert_equal(infos[index]["terminal_observation"], expected)
                assert infos[index]["TimeLimit.truncated"] == truncated
                assert infos[index]["episode"] == (info["elapsed_step"][0],) * 2
                ends.add(truncated)
                [expected], *_ = alone.step(action)
            np.testing.assert_equal(observations[index], expected)
    assert ends == {True, False}


def test_envpool_keeps_its_own_seed_until_given_another():
    env = VectorEnvAdapter(envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=5, render_mode="rgb_array"))
    first = env.reset()
    env.seed(2**32 - 2)
    assert (env.reset() != first).all()
    env.seed(5)
    np.testing.assert_equal(env.reset(), first)
    assert len(env.get_images()) == 2


@pytest.mark.parametrize("task", ["Pendulum-v1", "HalfCheetah-v4", "FrozenLake-v1", "CartpoleBalance-v1"])
def test_envpool_spaces_of_every_kind(task):
    env = VectorEnvAdapter(envpool.make_gymnasium(task, num_envs=3, max_episode_steps=2))
    env.reset()
    actions = np.array([env.action_space.sample() for _ in range(3)], np.float32)
    (_, first, _, _), (_, second, dones, infos) = env.step(actions), env.step(actions)
    space = env.observation_space
    assert dones.all() and flatten(space, infos[2]["terminal_observation"]).shape == (flatdim(space),)
    assert infos[2]["episode"]["r"] == pytest.approx(first[2] + second[2])


def test_envpool_lives_end_episodes_but_the_score_is_the_whole_unclipped_game():
    settings = {"task_id": "Asterix-v5", "episodic_life": True, "reward_clip": True, "seed": 7}
    _, steps = trace(VectorEnvAdapter(envpool.make_gymnasium(**settings)), 500, seed=None)
    alone, score, length = envpool.make_gymnasium(**settings), 0, 0
    alone.reset()
    for action in np.random.default_rng(0).integers(9, size=(500, 1)):
        _, _, [terminated], _, info = alone.step(action)
        score, length = score + info["reward"][0], length + 1
        if info["terminated"][0]:
            break
        if terminated:
            alone.step(action)
    assert episodes(steps)[0] == (score, length)
    game = steps[:length]
    assert [infos[0]["lives"] for _, _, dones, infos, _ in game if dones[0]] == [2, 1, 0]
    assert score == 50 * sum(rewards[0] for _, rewards, *_ in game) > 0


def test_ale_modes_agree_though_the_instances_share_metadata():
    settings = {"game": "breakout", "num_envs": 2, "max_num_frames_per_episode": 150, "episodic_life": True}
    next_step = AtariVectorEnv(**settings, autoreset_mode="NextStep")
    same_step = AtariVectorEnv(**settings, autoreset_mode="SameStep")
    assert next_step.metadata is same_step.metadata
    first, second = (trace(VectorEnvAdapter(env), 200, seed=2**32 - 5)[1] for env in (next_step, same_step))
    np.testing.assert_equal([step[:3] for step in first], [step[:3] for step in second])
    for key in ("terminal_observation", "TimeLimit.truncated", "episode"):
        np.testing.assert_equal(*([info.get(key) for step in run for info in step[3]] for run in (first, second)))
    assert any(step[2].sum() == 1 for step in first), "no partial reset was tried"
    assert {info["TimeLimit.truncated"] for step in first for info in step[3] if "episode" in info} == {True, False}


def test_ale_life_loss_needs_same_step_and_then_counts_whole_games():
    with pytest.raises(ValueError, match='Add autoreset_mode="SameStep"'):
        VectorEnvAdapter(AtariVectorEnv("breakout", 1, life_loss_info=True))
    env = AtariVectorEnv("breakout", 1, life_loss_info=True, autoreset_mode="SameStep")
    _, steps = trace(VectorEnvAdapter(env), 400)
    length = episodes(steps)[0][1]
    assert sum(dones[0] for _, _, dones, *_ in steps[:length]) == 5


def test_ale_episodic_life_is_accepted():
    _, steps = trace(VectorEnvAdapter(AtariVectorEnv("breakout", 1, episodic_life=True)), 100)
    assert len(episodes(steps)) == sum(dones[0] for _, _, dones, *_ in steps) > 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_clips_for_the_learner_and_logs_the_real_score(mode):
    def run(**settings):
        settings |= {"max_num_frames_per_episode": 600, "autoreset_mode": mode}
        return trace(VectorEnvAdapter(gym.make_vec("ALE/Asterix-v5", 2, **settings)), 160)[1]

    clipped, raw = run(), run(reward_clipping=False)
    score, length = episodes(clipped)[0]
    assert (score, length) == episodes(raw)[0]
    assert score == sum(step[1][0] for step in raw[:length]) == 50 * sum(step[1][0] for step in clipped[:length]) > 0


def test_an_ale_pool_that_does_not_tell_its_settings_gets_a_warning():
    with pytest.warns(UserWarning, match="not be game scores.*make_vec"):
        VectorEnvAdapter(AtariVectorEnv("pong", 1))


def interrupt_a_step(env):
    def send_alone(actions):
        env.vector_env.send(actions)
        raise KeyboardInterrupt

    env.reset()
    env.vector_env.step = send_alone
    with pytest.raises(KeyboardInterrupt):
        env.step([0, 0])
    del env.vector_env.step


@pytest.mark.parametrize(
    ("make", "clock", "tick"),
    [
        (lambda: envpool.make_gymnasium("CartPole-v1", num_envs=2), "elapsed_step", 1),
        (lambda: gym.make_vec("ALE/Pong-v5", 2, noop_max=0, use_fire_reset=False), "episode_frame_number", 4),
    ],
    ids=["envpool", "ale-py"],
)
def test_a_pool_goes_on_after_ctrl_c_between_a_command_and_its_reply(make, clock, tick):
    env = VectorEnvAdapter(make())
    interrupt_a_step(env)
    env.reset()
    assert [env.reset_infos[1][clock], env.step([0, 0])[3][1][clock]] == [0, tick]


def test_an_interrupted_ale_pool_that_cannot_be_made_again_says_so():
    env = VectorEnvAdapter(AtariVectorEnv("pong", 2))
    interrupt_a_step(env)
    with pytest.raises(RuntimeError, match=r"interrupted.*set_env\(\)"):
        env.reset()


def test_ale_takes_actions_of_any_type():
    env = VectorEnvAdapter(AtariVectorEnv("pong", 1, continuous=True, noop_max=0))
    env.reset()
    start = env.reset_infos[0]["frame_number"]
    assert env.step(np.zeros((1, 3), np.float64))[3][0]["frame_number"] == start + 4


def test_torch_keeps_its_threads_and_results_around_an_atari_step(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    env = VectorEnvAdapter(envpool.make_gymnasium("Pong-v5"))
    env.reset()
    threads, matrix = th.get_num_threads(), th.rand(400, 400)
    product = matrix @ matrix
    env.step([0])
    assert th.equal(matrix @ matrix, product) and th.get_num_threads() == threads


def test_a_pool_learns_and_its_checkpoint_says_that_episodes_begin_anew(tmp_path):
    def make():
        return envpool.make_gymnasium("CartPole-v1", num_envs=8)

    model = A2CVariant("MlpPolicy", make(), seed=0).learn(30_000)
    # Random play scores 22.
    assert evaluate_policy(model, VectorEnvAdapter(make()), 8)[0] > 100
    model.save_checkpoint(tmp_path / "run.zip")
    with pytest.warns(UserWarning, match="cannot be pickled"):
        resumed = A2CVariant.load_checkpoint(tmp_path / "run.zip", make())
    assert resumed.learn(40, reset_num_timesteps=False).num_timesteps == 30_040


def transformed_same_step():
    env = AtariVectorEnv("pong", 1, autoreset_mode="SameStep")
    AtariVectorEnv("pong", 1)  # Overwrites the mode that the wrapper checks.
    return TransformObservation(env, np.flip)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), "Leave batch_size out"),
        (lambda: AtariVectorEnv("pong", 2, batch_size=1), "Leave batch_size out"),
        (lambda: envpool.make_dm("CartPole-v1"), "make_gymnasium"),
        (lambda: envpool.make_gymnasium("TicTacToe-v1"), "several players"),
        (transformed_same_step, "last observation unchanged"),
    ],
)
def test_refusals_name_the_form_that_works(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        VectorEnvAdapter(make())
