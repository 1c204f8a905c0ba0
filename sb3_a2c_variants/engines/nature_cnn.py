"""SB3's preprocessing and ``NatureCNN``, arranged for the CPU. The numbers are the same up to rounding."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import nn

from sb3_a2c_variants.compiled import lean_kernel
from sb3_a2c_variants.inheritance import HOOKS, own_method, replaces_method
from sb3_a2c_variants.spaces import parts

LAYERS = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]
# With fewer environments, a backward pass for each step costs more than a second forward pass does.
FEWEST_ROWS_TO_KEEP = 8
ROWS_AT_ONCE = 64
MOST_CHANNELS_TO_UNROLL = 4
# About 1,200 Atari observations. Their activations take seven times as much.
MAX_KEPT_PIXELS = 2**25


def has_plain_nature_cnn(policy: ActorCriticPolicy) -> bool:
    """Whether :class:`NatureFeatures` does all that ``policy.extract_features`` would."""
    modules = policy.features_extractor.modules()
    return (
        policy.share_features_extractor
        and policy.normalize_images
        and policy.device.type == "cpu"
        and not own_method(policy, ActorCriticPolicy, "extract_features")
        and not any(replaces_method(each) or any(getattr(each, hooks) for hooks in HOOKS) for each in modules)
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
        self._cnns = {key: _Cnn(extractor) for key, extractor in _plain_cnns(policy).items()}

    def __call__(self, inputs: Any, n_envs: int = 0) -> th.Tensor:
        """:param n_envs: Given if ``inputs`` are a rollout's: one step of it without autograd, or all of it with."""
        if None in self._cnns:
            return self._cnns[None](inputs, n_envs)
        features = [
            self._cnns[key](inputs[key], n_envs)
            if key in self._cnns
            else extractor(preprocess_obs(inputs[key], self._policy.observation_space[key]))
            for key, extractor in self._policy.features_extractor.extractors.items()
        ]
        return th.cat(features, dim=1)


class _Cnn:
    """Keeps the convolutions of acting with their graph. The update takes them if its pixels and weights are theirs."""

    def __init__(self, extractor: Any) -> None:
        self._extractor, self._parameters = extractor, list(extractor.cnn.parameters())
        self._pixels: list[np.ndarray] = []
        self._maps: list[th.Tensor] = []
        self._weights: list[tuple[int, bytes]] = []

    def __call__(self, pixels: th.Tensor, n_envs: int) -> th.Tensor:
        if n_envs < FEWEST_ROWS_TO_KEEP:
            maps = self._in_pieces(pixels, ROWS_AT_ONCE)
        else:
            self._drop_if_outdated()
            maps = self._for_update(pixels, n_envs) if th.is_grad_enabled() else self._for_acting(pixels)
        return _linear(maps, self._extractor.linear[0]).relu_()

    def _for_acting(self, pixels: th.Tensor) -> th.Tensor:
        if (len(self._maps) + 1) * pixels.numel() > MAX_KEPT_PIXELS:
            return self._convolve(pixels)
        with th.enable_grad():
            maps = self._convolve(pixels)
        self._pixels, self._maps = [*self._pixels, pixels.numpy().copy()], [*self._maps, maps]
        return maps.detach()

    def _for_update(self, pixels: th.Tensor, n_envs: int) -> th.Tensor:
        steps, seen, maps = pixels.split(n_envs), self._pixels, self._maps
        self._pixels, self._maps = [], []
        if len(seen) == len(steps) and all(map(np.array_equal, seen, map(th.Tensor.numpy, steps))):
            return th.cat(maps)
        # Step by step, as in acting, so that a resumed run rounds as the unbroken one does.
        return self._in_pieces(pixels, n_envs)

    def _drop_if_outdated(self) -> None:
        # Autograd refuses weights that torch has written to, even the same numbers; other writers leave no mark.
        weights = [(each._version, each.detach().numpy().tobytes()) for each in self._parameters]
        if weights != self._weights:
            self._pixels, self._maps, self._weights = [], [], weights

    def _in_pieces(self, pixels: th.Tensor, rows: int) -> th.Tensor:
        """A piece's activations stay in the processor's cache, and its memory is used again by the next."""
        return self._convolve(pixels) if len(pixels) <= rows else th.cat([*map(self._convolve, pixels.split(rows))])

    def _convolve(self, pixels: th.Tensor) -> th.Tensor:
        maps = _channels_last(pixels).div_(255)
        for layer in self._extractor.cnn:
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
