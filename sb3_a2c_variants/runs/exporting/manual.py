"""What a user must know to run one file."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.envs import CompiledVecEnv
from sb3_a2c_variants.runs.exporting.layout import Layout, name_of


def manual(model: Any, layout: Layout) -> str:
    """:param model: An ``onnx.ModelProto``."""
    env = layout.outside.envs[0] if isinstance(layout.outside, CompiledVecEnv) else layout.outside
    source = "the vector environment" if isinstance(env, VecEnv) else name_of(env)
    meanings = {
        "observation": f"as {source} returns it",
        "action_masks": "true for each action that is allowed",
        "state": "zeros when an episode starts, and then the last next_state",
        "action": f"the likeliest, as {source} takes it",
        "next_state": "for the next step",
    }
    rows = [
        (direction, value.name, _type_of(value), meanings[value.name.partition(".")[0]])
        for direction, values in (("in", model.graph.input), ("out", model.graph.output))
        for value in values
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if isinstance(layout.outside, gym.Wrapper):
        lines.append(f"Keep around your environment: {source}, and every wrapper under it")
    for heading, wrappers in (
        ("In the file, so leave off your environment", layout.inside),
        ("Left out, as they changed no observation or action during the check", layout.watched),
    ):
        if wrappers:
            lines.append(f"{heading}: {', '.join(map(name_of, wrappers))}")
    if any(entry.key == "wrapper_statistics" for entry in model.metadata_props):
        lines.append("A wrapper that you keep needs what it had learnt. See wrapper_statistics in the file's metadata.")
    return "\n".join(lines)


def _type_of(value: Any) -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = value.type.tensor_type
    sizes = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
    return f"{tensor_dtype_to_np_dtype(tensor.elem_type)} [{sizes}]"
