"""
Write a run's policy as one ONNX file.

``layout`` chooses the wrappers that go in, ``twins`` and ``actor`` are they and the policy in torch, ``graph`` traces
them, and ``check`` compares the result with ``predict``.
"""

import json
import os
import traceback
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_a2c_variants import __version__
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.extras import require_extra
from sb3_a2c_variants.common.system import replacing
from sb3_a2c_variants.common.threads import limited_threads
from sb3_a2c_variants.presets.settings import count
from sb3_a2c_variants.presets.wrapper_statistics import WrapperStatistics
from sb3_a2c_variants.runs.exporting.check import Check
from sb3_a2c_variants.runs.exporting.graph import Graph
from sb3_a2c_variants.runs.exporting.layout import Layout
from sb3_a2c_variants.runs.exporting.manual import manual
from sb3_a2c_variants.runs.saved import open_run
from sb3_a2c_variants.study.run.evaluation import training_untouched

FATAL_ONLY = 4


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    keep_wrapper: str | None = None,
    check_steps: int = 1000,
    **opening: Any,
) -> str:
    """
    Write a run's greedy policy as one ONNX file, from raw observations to the environment's own actions.

    The file is first compared with ``predict`` on real episodes. If anything fails, ``out`` stays as it was.

    :param run: A folder from ``train``, one run of a study, or a model's file with ``env=``.
    :param out: A name that ends in ``.onnx``.
    :param keep_wrapper: The class name of a wrapper that you keep around your environment, with all those under it.
        The file then takes that wrapper's observations and gives its actions.
    :param check_steps: For how many steps to compare.
    :param opening: ``best``, ``env`` and the other arguments of :func:`open_run`.
    :return: A description of the file's inputs and outputs. It is also the file's ``doc_string``.
    """
    require_extra("onnx", "export", "onnx", "onnxruntime", "onnxscript")
    count(1).require("check_steps", check_steps)
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise SettingsError(f"{out} is not the name of an ONNX file. Give one such as policy.onnx.")
    saved = open_run(run, **opening)
    with training_untouched(saved.model), limited_threads(1), saved.environments() as env:
        layout = Layout(env, saved.normalizer, keep_wrapper)
        with replacing(path) as file:
            try:
                graph = Graph(saved.model, layout)
                model = graph.to_onnx()
                _annotate(model, layout)
                content = model.SerializeToString()
                session = _open(content)
            except Exception as error:
                raise _untraceable(error) from error
            Check(session, graph.examples, saved, layout).run(env, check_steps)
            file.write(content)
    return model.doc_string


def _annotate(model: Any, layout: Layout) -> None:
    model.producer_name, model.producer_version = "sb3-a2c-variants", __version__
    keeps_some = isinstance(layout.outside, gym.Wrapper)
    if keeps_some and any(statistics := WrapperStatistics(layout.outside).get_wrapper_statistics()):
        text = json.dumps(statistics, default=lambda value: np.asarray(value).tolist())
        model.metadata_props.add(key="wrapper_statistics", value=text)
    model.doc_string = manual(model, layout)


def _open(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = FATAL_ONLY, 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _untraceable(error: BaseException) -> SettingsError:
    """torch buries the cause under pages of advice for its own developers."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
    own = [frame for frame in frames if not {"torch", "sb3_a2c_variants"} & {*Path(frame.filename).parts}]
    place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    cause = str(error).strip().partition("\n")[0]
    return SettingsError(
        f"the policy cannot be put into ONNX{place}: {cause:.300}\n"
        "Its own code must use torch's operations alone, with no NumPy and no `if` on a tensor's value."
    )
