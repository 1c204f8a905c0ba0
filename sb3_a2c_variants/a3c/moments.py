"""``VecNormalize``'s statistics as one array, and pooling those of several workers."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize


def _statistics(wrapper: VecNormalize) -> list[RunningMeanStd]:
    """Whether or not they are in use, since a callback may switch ``norm_obs``."""
    observed = vars(wrapper).get("obs_rms", {})
    return [wrapper.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed])]


def read(wrapper: VecNormalize) -> np.ndarray:
    """Three rows: the count, mean and variance of each number that the wrapper normalises."""
    statistics = _statistics(wrapper)
    moments, start = np.empty((3, sum(each.mean.size for each in statistics))), 0
    for each in statistics:
        stop = start + each.mean.size
        moments[0, start:stop], moments[1, start:stop], moments[2, start:stop] = (
            each.count,
            each.mean.ravel(),
            each.var.ravel(),
        )
        start = stop
    return moments


def write(wrapper: VecNormalize, moments: np.ndarray) -> None:
    start = 0
    for each in _statistics(wrapper):
        shape, stop = each.mean.shape, start + each.mean.size
        each.count = float(moments[0, start])
        each.mean, each.var = moments[1, start:stop].reshape(shape).copy(), moments[2, start:stop].reshape(shape).copy()
        start = stop


def merged(theirs: np.ndarray, ours: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The moments of all that two sets of statistics have seen, where both have seen ``common``."""
    their_shift, our_shift = theirs[1] - common[1], ours[1] - common[1]
    count = theirs[0] + ours[0] - common[0]
    shift = (theirs[0] * their_shift + ours[0] * our_shift) / count
    squares = theirs[0] * (theirs[2] + their_shift**2) + ours[0] * (ours[2] + our_shift**2) - common[0] * common[2]
    return np.array([count, common[1] + shift, np.maximum(squares / count - shift**2, 0)])
