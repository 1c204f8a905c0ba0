"""SB3's preprocessing and ``NatureCNN``, arranged for the CPU. The numbers are the same up to rounding."""

from collections.abc import Callable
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

LAYERS = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]
# In a step: 8 Atari observations. With fewer, a backward pass for each step costs more than a second forward pass.
FEWEST_PIXELS_TO_KEEP = 200_000
# About 1,200 Atari observations. Their activations take seven times as much.
MAX_KEPT_PIXELS = 2**25
# A piece this small stays in the processor's cache, and its memory is used again by the next.
ROWS_AT_ONCE = 64
# With many more, torch reorders them faster than the kernel does.
MOST_CHANNELS_TO_UNROLL = 4

Convolve = Callable[["Convolutions", th.Tensor], th.Tensor]
"""One of the public methods of :class:`Convolutions`."""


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
        self._cnns = {key: (Convolutions(each.cnn), each.linear[0]) for key, each in _plain_cnns(policy).items()}

    def __call__(self, inputs: Any, convolve: Convolve) -> th.Tensor:
        if None in self._cnns:
            return self._of_images(None, inputs, convolve)
        features = [
            self._of_images(key, inputs[key], convolve)
            if key in self._cnns
            else extractor(preprocess_obs(inputs[key], self._policy.observation_space[key]))
            for key, extractor in self._policy.features_extractor.extractors.items()
        ]
        return th.cat(features, dim=1)

    def _of_images(self, key: str | None, pixels: th.Tensor, convolve: Convolve) -> th.Tensor:
        convolutions, linear = self._cnns[key]
        return _linear(convolve(convolutions, pixels), linear).relu_()


class Convolutions:
    """Acting keeps its results with their graph. The update takes them if its pixels and filters are theirs."""

    def __init__(self, layers: nn.Sequential) -> None:
        self._layers, self._parameters = layers, list(layers.parameters())
        self._kept: list[tuple[np.ndarray, th.Tensor]] = []
        self._filters: list[tuple[int, bool, bytes]] = []
        self._rollout_fits = True

    def afresh(self, pixels: th.Tensor, rows: int = ROWS_AT_ONCE) -> th.Tensor:
        return self._convolve(pixels) if len(pixels) <= rows else th.cat([*map(self._convolve, pixels.split(rows))])

    def for_acting(self, pixels: th.Tensor) -> th.Tensor:
        if (len(self._kept) + 1) * pixels.numel() > MAX_KEPT_PIXELS:
            self._kept, self._rollout_fits = [], False
        if pixels.numel() < FEWEST_PIXELS_TO_KEEP or not self._rollout_fits or th.is_inference_mode_enabled():
            return self._convolve(pixels)
        self._drop_if_outdated()
        with th.enable_grad():
            maps = self._convolve(pixels)
        self._kept.append((pixels.numpy().copy(), maps))
        return maps

    def for_update(self, pixels: th.Tensor, n_envs: int) -> th.Tensor:
        if pixels[:n_envs].numel() < FEWEST_PIXELS_TO_KEEP:
            return self.afresh(pixels)
        self._drop_if_outdated()
        steps = [step.numpy() for step in pixels.split(n_envs)]
        is_kept = len(self._kept) == len(steps) and all(map(np.array_equal, (seen for seen, _ in self._kept), steps))
        maps = [each for _, each in self._kept] if is_kept else []
        self._kept, self._rollout_fits = [], pixels.numel() <= MAX_KEPT_PIXELS
        # Afresh too it goes step by step, so that a resumed run rounds as the unbroken one does.
        return th.cat(maps) if is_kept else self.afresh(pixels, n_envs)

    def _drop_if_outdated(self) -> None:
        # Autograd refuses weights that torch has written to, even the same numbers; other writers leave no mark.
        filters = [(each._version, each.requires_grad, each.detach().numpy().tobytes()) for each in self._parameters]
        if filters != self._filters:
            self._kept, self._filters = [], filters

    def _convolve(self, pixels: th.Tensor) -> th.Tensor:
        maps = _channels_last(pixels).div_(255)
        for layer in self._layers:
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
