"""Each twin gives what its wrapper gives, step by step."""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_a2c_variants.runs.exporting.tensors import State, array_spaces, input_name
from sb3_a2c_variants.runs.exporting.twins import OBSERVATION_TWINS, cast
from tests.runs.exporting.test_files import named
from tests.runs.exporting.toys import Toy


def frozen_normalizer(env):
    wrapper = wrappers.NormalizeObservation(env)
    wrapper.obs_rms.mean, wrapper.obs_rms.var = np.float64([1, 2, 3]) + 1e9, np.float64([4, 1e-9, 1])
    wrapper.update_running_mean = False
    return wrapper


def frozen_vec_normalizer(envs, **arguments):
    wrapper = VecNormalize(envs, clip_obs=0.9, **arguments)
    for statistics in wrapper.obs_rms.values() if isinstance(wrapper.obs_rms, dict) else [wrapper.obs_rms]:
        statistics.mean, statistics.var = np.full_like(statistics.mean, 1e9 + 1), np.ones_like(statistics.var)
    wrapper.training = False
    return wrapper


def assert_same(wrapper, raw_space, pairs):
    """:param pairs: Batches of one, from before and after the wrapper."""
    twin, rows = OBSERVATION_TWINS[type(wrapper)](wrapper), None
    for raw, wanted in pairs:
        state = State(rows)
        given = twin({keys: th.tensor(raw[input_name(keys)]) for keys in array_spaces(raw_space)}, state)
        given, rows = cast(wrapper.observation_space)(given, state), state.next_rows()
        assert [*map(input_name, given)] == [*map(input_name, array_spaces(wrapper.observation_space))]
        for keys, batch in given.items():
            np.testing.assert_array_equal(batch.numpy(), wanted[input_name(keys)])


@pytest.mark.parametrize(
    ("observations", "wrap"),
    [
        ("far", frozen_normalizer),
        ("box", partial(wrappers.RescaleObservation, min_obs=np.float32(5000.3), max_obs=np.float32(5001))),
        ("far", partial(wrappers.RescaleObservation, min_obs=-1, max_obs=0.3)),
        ("grid", partial(wrappers.ReshapeObservation, shape=(3, 1, 2))),
        ("grid", partial(wrappers.DtypeObservation, dtype=np.int32)),
        ("discrete", partial(wrappers.DtypeObservation, dtype=np.float32)),
        ("image", wrappers.GrayscaleObservation),
        ("tuple", partial(wrappers.FilterObservation, filter_keys=[2, 0])),
        ("nested", partial(wrappers.FilterObservation, filter_keys=["table", "pair"])),
        ("dict", wrappers.FlattenObservation),
        ("tuple", wrappers.FlattenObservation),
        ("discrete", wrappers.FlattenObservation),
        ("dict", partial(wrappers.FrameStackObservation, stack_size=3)),
        ("discrete", partial(wrappers.FrameStackObservation, stack_size=3, padding_type=np.int64(2))),
        ("far", partial(wrappers.FrameStackObservation, stack_size=2, padding_type="zero")),
        ("box", partial(wrappers.FrameStackObservation, stack_size=1)),
    ],
)
def test_gymnasiums_wrappers(observations, wrap):
    def episode(env):
        steps = [env.reset(seed=0)[0], *(env.step(np.zeros(2))[0] for _ in range(5))]
        return [{name: np.array([value]) for name, value in named("observation", each).items()} for each in steps]

    bare, wrapper = Toy(observations), wrap(Toy(observations))
    assert_same(wrapper, bare.observation_space, zip(episode(bare), episode(wrapper), strict=True))


@pytest.mark.parametrize(
    ("observations", "wrap"),
    [
        ("far", frozen_vec_normalizer),
        ("dict", partial(frozen_vec_normalizer, norm_obs_keys=["far"])),
        ("two", partial(VecFrameStack, n_stack=3)),
        ("grid", partial(VecFrameStack, n_stack=3, channels_order="first")),
        ("image", partial(VecFrameStack, n_stack=2)),
        ("box", partial(VecFrameStack, n_stack=1)),
    ],
)
def test_sb3s_wrappers(observations, wrap):
    def episode(envs):
        envs.seed(0)
        for step in range(6):
            batch = envs.step(np.zeros((1, 2)))[0] if step else envs.reset()
            yield named("observation", batch)

    bare, wrapper = (DummyVecEnv([partial(Toy, observations)]) for _ in range(2))
    wrapper = wrap(wrapper)
    assert_same(wrapper, bare.observation_space, zip(episode(bare), episode(wrapper), strict=True))
