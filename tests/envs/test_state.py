import multiprocessing
import threading

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_a2c_variants.envs import VectorEnvAdapter
from sb3_a2c_variants.envs.state import NotRestorable, capture, restore
from tests.long_runs import batched, cartpoles, in_processes, pendulums, run_script
from tests.toy_envs import Diary


def play(env, steps=30):
    env.action_space.seed(0)
    seen = []
    for _ in range(steps):
        observations, rewards, dones, infos = env.step(np.array([env.action_space.sample()] * env.num_envs))
        returns = [float(info["episode"]["r"]) for info in infos if "episode" in info]
        seen.append([observations.tolist(), rewards.tolist(), dones.tolist(), returns])
    return seen


def under_way(env):
    env.seed(1), env.reset(), play(env, 7)
    return env


def one(kind):
    return lambda: DummyVecEnv([kind])


class Scheduler(Diary):
    """Its attributes have the names of some that Monitor and SubprocVecEnv must keep live."""

    t_start = processes = 0

    def step(self, action):
        self.t_start, self.processes = self.t_start + 1, self.processes + 2
        observation, _, *rest = super().step(action)
        return observation, self.t_start * self.processes, *rest


class World:
    """Stands for a compiled simulator."""

    def __init__(self, time=0):
        self.time, self.handle = time, threading.Lock()


class Simulated(Diary):
    def __init__(self):
        super().__init__()
        self.world = World()

    def step(self, action):
        self.world.time += 1
        observation, _, *rest = super().step(action)
        return observation, self.world.time, *rest


class SavesItsWorld(Simulated):
    def __getstate__(self):
        return vars(self) | {"world": self.world.time}

    def __setstate__(self, state):
        vars(self).update(state, world=World(state["world"]))


class DropsItsWorld(Simulated):
    def __getstate__(self):
        return vars(self) | {"world": None}

    def __setstate__(self, state):
        vars(self).update(state, world=World())


class RebuildsItself(Diary):
    def __reduce__(self):
        return type(self), ()


def holding(make):
    def make_env():
        env = Diary()
        env.held = make()
        return env

    return one(make_env)


def noisy():
    generator = np.random.default_rng(0)
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward + generator.random())


RESTORABLE = {
    "wrappers": lambda: VecMonitor(VecFrameStack(VecNormalize(DummyVecEnv([Diary] * 2)), 2)),
    "Gymnasium's wrappers": one(lambda: gym.wrappers.NormalizeObservation(gym.make("Acrobot-v1"))),
    "FrozenLake": lambda: make_vec_env("FrozenLake-v1", 2),
    "a closure": one(noisy),
    "processes": lambda: in_processes(Scheduler),
    "vector wrappers": lambda: VectorEnvAdapter(gym.wrappers.vector.ClipReward(batched("vector_entry_point"), 0, 0.5)),
    "async vector": lambda: VectorEnvAdapter(batched("async")),
    "async, same step": lambda: VectorEnvAdapter(batched("async", vector_kwargs={"autoreset_mode": "SameStep"})),
    "familiar names": one(Scheduler),
    "its own pickle": one(SavesItsWorld),
}
EXTRAS = {"Box2D": "Box2D", "MuJoCo": "mujoco", "Atari": "ale_py", "ale-py": "ale_py"}
LEAVES_OUT = "leaves part of its state out"
NOT_RESTORABLE = {
    "Box2D": (lambda: make_vec_env("LunarLander-v3"), f"LunarLander {LEAVES_OUT}"),
    "MuJoCo": (lambda: make_vec_env("HalfCheetah-v5"), f"HalfCheetahEnv {LEAVES_OUT}"),
    "Atari": (lambda: make_atari_env("ALE/Pong-v5"), f"AtariEnv {LEAVES_OUT}"),
    "Box2D in processes": (lambda: in_processes(lambda: gym.make("LunarLander-v3")), LEAVES_OUT),
    "Box2D in a vector": (lambda: VectorEnvAdapter(gym.make_vec("LunarLander-v3", 2, "sync")), LEAVES_OUT),
    "Box2D in an async vector": (lambda: VectorEnvAdapter(gym.make_vec("LunarLander-v3", 2, "async")), LEAVES_OUT),
    "envpool": (
        lambda: VectorEnvAdapter(pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=2)),
        "cannot be pickled",
    ),
    "ale-py's pool": (
        lambda: VectorEnvAdapter(gym.make_vec("ALE/Pong-v5", 1, reward_clipping=False)),
        "cannot be pickled",
    ),
    "a handle": (one(Simulated), "cannot be pickled.*lock"),
    "a dropped world": (one(DropsItsWorld), LEAVES_OUT),
    "its own __reduce__": (one(RebuildsItself), LEAVES_OUT),
    "an environment inside": (holding(DropsItsWorld), LEAVES_OUT),
    "a pipe": (holding(multiprocessing.Pipe), "a pipe to another process"),
}


@pytest.mark.parametrize("name", RESTORABLE)
def test_a_new_environment_goes_on_as_the_captured_one_does(name):
    env, new = under_way(RESTORABLE[name]()), RESTORABLE[name]()
    restore(new, capture(env))
    assert play(new) == play(env)
    env.close(), new.close()


@pytest.mark.parametrize("name", NOT_RESTORABLE)
def test_what_would_not_truly_come_back_is_refused_and_left_working(name):
    for word, module in EXTRAS.items():
        if word in name:
            pytest.importorskip(module)
    make_env, reason = NOT_RESTORABLE[name]
    env = under_way(make_env())
    with pytest.raises(NotRestorable, match=reason):
        capture(env)
    play(env, 1), env.close()


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (cartpoles, lambda: VecFrameStack(cartpoles(), 1)),
        (pendulums, lambda: make_vec_env("Pendulum-v1", 2, env_kwargs={"g": 1.6})),
        (lambda: in_processes(Diary), lambda: in_processes(Scheduler)),
        (lambda: in_processes(Diary), lambda: DummyVecEnv([Diary] * 2)),
        (RESTORABLE["async vector"], RESTORABLE["async, same step"]),
    ],
    ids=["a wrapper", "a setting", "in the processes", "no processes", "an autoreset mode"],
)
def test_an_environment_that_is_built_otherwise_is_not_overwritten(then, now):
    then, now = under_way(then()), now()
    with pytest.raises(NotRestorable, match=r"it was built of .*, and this one of"):
        restore(now, capture(then))
    then.close(), now.close()


def test_the_users_objects_stay_in_place(tmp_path):
    def make_env(folder):
        return VecNormalize(make_vec_env("CartPole-v1", monitor_dir=tmp_path / folder))

    env, new = under_way(make_env("first")), make_env("second")
    cart, shared = new.envs[0].unwrapped, new.obs_rms
    restore(new, capture(env))
    assert new.envs[0].unwrapped is cart and new.obs_rms is shared and shared.count == env.obs_rms.count
    returns = [each for step in play(new, 100) for each in step[-1]]
    assert load_results(tmp_path / "second").r.tolist() == returns != []


def test_the_state_names_no_class_of_this_package():
    vectors = RESTORABLE["vector wrappers"](), RESTORABLE["async vector"](), VectorEnvAdapter(batched("sync"))
    for env in (*vectors, cartpoles()):
        assert b"sb3_a2c_variants" not in b"".join(capture(under_way(env)))
        env.close()


CLASSES_OF_THE_SCRIPT = """
    import enum, pickle
    from pathlib import Path
    import gymnasium as gym
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
    from sb3_a2c_variants.envs.state import capture, restore

    class Phase(enum.Enum):
        DAY, NIGHT = 0, 1

    class Days(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self, seed=None):
            self.phase = Phase.NIGHT
            return 0, {}

        def is_night(self):
            return self.phase is Phase.NIGHT

    if __name__ == "__main__":
        envs, file = [DummyVecEnv([Days]), SubprocVecEnv([Days])], Path(__file__).with_name("states")
        if file.exists():
            list(map(restore, envs, pickle.loads(file.read_bytes())))
            print([env.env_method("is_night") for env in envs])
        else:
            file.write_bytes(pickle.dumps([(env.reset(), capture(env))[1] for env in envs]))
"""


def test_an_instance_of_a_class_in_the_users_script_is_still_one_in_a_new_process(tmp_path):
    run_script(CLASSES_OF_THE_SCRIPT, folder=tmp_path)
    assert run_script(CLASSES_OF_THE_SCRIPT, folder=tmp_path) == "[[True], [True]]\n"
