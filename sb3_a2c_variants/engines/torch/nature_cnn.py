"""SB3's preprocessing and ``NatureCNN``, arranged for the CPU. The numbers are the same up to rounding."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import nn

from sb3_a2c_variants.common.kernels import lean_kernel
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import parts
from sb3_a2c_variants.compat.torch import has_global_hook, has_hook
from sb3_a2c_variants.normalization import standardizers_of

LAYERS = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]
# A piece this small stays in the processor's cache, and its memory is used again by the next.
ROWS_AT_ONCE = 64
# With many more, torch reorders them faster than the kernel does.
MOST_CHANNELS_TO_UNROLL = 4


def has_plain_nature_cnn(policy: ActorCriticPolicy) -> bool:
    """Whether :class:`NatureFeatures` does all that ``policy.extract_features`` would."""
    modules = policy.features_extractor.modules()
    return (
        policy.share_features_extractor
        and policy.normalize_images
        and policy.device.type == "cpu"
        and not overridden(policy, ActorCriticPolicy, "extract_features")
        and not any(overridden(each, type(each)) or has_hook(each) for each in modules)
        and not has_global_hook()
        and bool(_plain_cnns(policy))
    )


def _plain_cnns(policy: ActorCriticPolicy) -> dict[str | None, Any]:
    """By the key of the observation that each reads."""
    whole: Any = policy.features_extractor
    extractors = whole.extractors if type(whole) is CombinedExtractor else {None: whole}
    spaces = parts(policy.observation_space)
    return {
        key: extractor
        for key, extractor in extractors.items()
        if type(extractor) is NatureCNN
        and [type(layer) for layer in (*extractor.cnn, *extractor.linear)] == LAYERS
        and extractor.linear[0].bias is not None
        and is_image_space(spaces[key])
    }


class NatureFeatures:
    """The features of a policy whose extractor is a ``NatureCNN``, or a ``CombinedExtractor`` with some."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy: Any = policy
        self._cnns = _plain_cnns(policy)

    def __call__(self, inputs: Any) -> th.Tensor:
        if None in self._cnns:
            return _features(self._cnns[None], inputs)
        features = [
            _features(extractor, inputs[key]) if key in self._cnns else extractor(self._preprocessed(key, inputs[key]))
            for key, extractor in self._policy.features_extractor.extractors.items()
        ]
        return th.cat(features, dim=1)

    def _preprocessed(self, key: str, observations: th.Tensor) -> Any:
        inputs = preprocess_obs(observations, self._policy.observation_space[key])
        standardizer = standardizers_of(self._policy).get(key)
        return inputs if standardizer is None else standardizer(inputs)


def _features(extractor: NatureCNN, pixels: th.Tensor) -> th.Tensor:
    maps = [_convolve(extractor.cnn, piece) for piece in pixels.split(ROWS_AT_ONCE)]
    return _linear(maps[0] if len(maps) == 1 else th.cat(maps), extractor.linear[0]).relu_()  # type: ignore[arg-type]


def _convolve(layers: nn.Sequential, pixels: th.Tensor) -> th.Tensor:
    maps = _channels_last(pixels).div_(255)
    for layer in layers:
        maps = maps.relu_() if type(layer) is nn.ReLU else layer(maps)
    return maps


def _channels_last(pixels: th.Tensor) -> th.Tensor:
    """A float copy in the layout that oneDNN convolves fastest. torch takes seven times as long to reorder it."""
    rows, channels, height, width = pixels.shape
    if pixels.dtype != th.uint8 or not pixels.is_contiguous() or channels > MOST_CHANNELS_TO_UNROLL:
        return pixels.contiguous(memory_format=th.channels_last).to(th.float32, copy=True)
    images = th.empty((rows, height, width, channels), dtype=th.float32)
    _interleave(pixels.numpy().reshape(rows, channels, -1), (0,) * channels, images.numpy().reshape(rows, -1))
    return images.permute(0, 3, 1, 2)


@lean_kernel
def _interleave(planes: np.ndarray, one_per_channel: tuple[int, ...], out: np.ndarray) -> None:
    channels = len(one_per_channel)  # A tuple's length is known when compiling, so the inner loop becomes SIMD.
    for row in range(len(planes)):
        for j in range(planes.shape[2]):
            for c in range(channels):
                out[row, j * channels + c] = planes[row, c, j]


def _linear(inputs: th.Tensor, layer: nn.Linear) -> th.Tensor:
    """
    ``layer(inputs)`` through oneDNN, which for few rows and a wide layer is up to twice as fast as torch's BLAS.

    The weight plays the image and the rows play 1 x 1 filters, as only the filters are repacked at each call.
    """
    weight_as_image = layer.weight.view(1, layer.out_features, 1, layer.in_features).permute(0, 3, 1, 2)
    return (nn.functional.conv2d(weight_as_image, inputs[:, :, None, None])[0, :, :, 0] + layer.bias).contiguous()
