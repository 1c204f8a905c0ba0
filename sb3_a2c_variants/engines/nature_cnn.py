"""SB3's preprocessing and ``NatureCNN``, arranged for the CPU. The numbers are the same up to rounding."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_a2c_variants.inheritance import HOOKS, own_method, replaces_method


def is_plain_nature_cnn(policy: ActorCriticPolicy) -> bool:
    extractor: Any = policy.features_extractor
    return (
        type(extractor) is NatureCNN
        and [type(layer) for layer in extractor.linear] == [nn.Linear, nn.ReLU]
        and extractor.linear[0].bias is not None
        and not any(replaces_method(part) or any(getattr(part, h) for h in HOOKS) for part in extractor.modules())
        and policy.share_features_extractor
        and policy.normalize_images
        and policy.device.type == "cpu"
        and is_image_space(policy.observation_space)
        and not own_method(policy, ActorCriticPolicy, "extract_features")
    )


class NatureFeatures:
    def __init__(self, extractor: Any) -> None:
        self._extractor = extractor
        self._spare: th.Tensor | None = None
        self._in_use: th.Tensor | None = None

    def __call__(self, pixels: th.Tensor) -> th.Tensor:
        images = self._float_images(pixels.contiguous(memory_format=th.channels_last)).div_(255)
        return _linear(self._extractor.cnn(images), self._extractor.linear[0]).relu_()

    def release(self) -> None:
        """The backward pass is over, so the next may reuse its images' memory."""
        self._spare, self._in_use = self._in_use, None

    def _float_images(self, pixels: th.Tensor) -> th.Tensor:
        # A batch's worth of new memory takes longer to fault in than the first convolution takes.
        if not th.is_grad_enabled() or self._in_use is not None:
            return pixels.to(th.float32, copy=True)
        fits = self._spare is not None and self._spare.shape == pixels.shape
        self._in_use = self._spare.copy_(pixels) if fits else pixels.to(th.float32, copy=True)  # type: ignore[union-attr]
        return self._in_use


def _linear(inputs: th.Tensor, layer: nn.Linear) -> th.Tensor:
    """
    ``layer(inputs)`` through oneDNN, which for few rows and a wide layer is up to twice as fast as torch's BLAS.

    The weight plays the image and the rows play 1 x 1 filters, as only the filters are repacked at each call.
    """
    weight_as_image = layer.weight.view(1, layer.out_features, 1, layer.in_features).permute(0, 3, 1, 2)
    return (nn.functional.conv2d(weight_as_image, inputs[:, :, None, None])[0, :, :, 0] + layer.bias).contiguous()
