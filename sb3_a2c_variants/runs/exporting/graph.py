"""The whole way from a raw observation to the environment's action, traced into ONNX."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_a2c_variants.common.spaces import choice_bounds
from sb3_a2c_variants.compat.torch import unvalidated_distributions
from sb3_a2c_variants.runs.exporting.actor import greedy_actions
from sb3_a2c_variants.runs.exporting.layout import Layout
from sb3_a2c_variants.runs.exporting.tensors import State, array_spaces, input_name, torch_dtype

# The oldest that torch's exporter writes, so the most runtimes read it.
OPSET = 18
# torch takes a size of 1 to be fixed.
EXAMPLE_BATCH = 2


class Graph(nn.Module):
    """Its inputs and outputs are those of the file."""

    def __init__(self, model: Any, layout: Layout) -> None:
        super().__init__()
        self.policy = model.policy
        self._before, self._after = layout.observation_twins(), layout.action_twins()
        self._parts = array_spaces(layout.outside.observation_space)
        self._action_dtype = _action_dtype(layout.outside.action_space)
        self.eval()
        #: An example of each input, by name.
        self.examples = {input_name(keys): _example(part) for keys, part in self._parts.items()}
        if getattr(model, "use_masking", False):
            self.examples["action_masks"] = th.ones(EXAMPLE_BATCH, choice_bounds(model.action_space)[-1], dtype=th.bool)
        with th.no_grad():
            _, *state = self(self.examples)
        if state:
            self.examples["state"] = th.zeros_like(state[0])

    def forward(self, inputs: dict[str, th.Tensor]) -> tuple[th.Tensor, ...]:
        observations, state = {keys: inputs[input_name(keys)] for keys in self._parts}, State(inputs.get("state"))
        for transform in self._before:
            observations = transform(observations, state)
        actions = greedy_actions(self.policy, observations, inputs.get("action_masks"), state)
        for convert in self._after:
            actions = convert(actions)
        actions, next_state = actions.to(self._action_dtype), state.next_rows()
        return (actions,) if next_state is None else (actions, next_state)

    def to_onnx(self) -> Any:
        """An ``onnx.ModelProto``, with the weights in it."""
        batch = th.export.Dim("batch")
        with _quiet(), unvalidated_distributions():
            program: Any = th.onnx.export(
                self,
                kwargs={"inputs": self.examples},
                input_names=list(self.examples),
                output_names=["action", "next_state"] if "state" in self.examples else ["action"],
                dynamic_shapes={"inputs": {name: {0: batch} for name in self.examples}},
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the user's paths and lines of code.
        return program.model_proto


def _example(space: Any) -> th.Tensor:
    value = np.broadcast_to(getattr(space, "start", 0), (EXAMPLE_BATCH, *space.shape))
    return th.from_numpy(value.astype(space.dtype, order="C"))


def _action_dtype(space: Any) -> th.dtype:
    """A ``Box`` of integers is given fractions in training too."""
    is_fractional = isinstance(space, spaces.Box) and space.dtype != np.float64
    return torch_dtype(np.float32 if is_fractional else space.dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs, warns and prints about its own affairs. What concerns the user, it raises."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
