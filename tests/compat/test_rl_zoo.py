"""This fails when RL Zoo renames what ``compat/rl_zoo.py`` relies on. It is not imported, as it patches Gymnasium."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(find_spec("rl_zoo3") is None, reason="needs the zoo extra")
def test_the_manager_still_goes_through_the_names_that_we_extend():
    source = Path(find_spec("rl_zoo3").origin).with_name("exp_manager.py").read_text()
    used = {ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    assert {"self._preprocess_schedules", "self._load_pretrained_agent", "self._hyperparams"} <= used
