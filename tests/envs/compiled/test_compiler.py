"""What compiles, what is said of code that does not, and that no edit is served from a cache."""

import subprocess
import sys
import textwrap
from importlib import util

import numpy as np
import pytest

from sb3_a2c_variants.envs import CompileError
from sb3_a2c_variants.envs.compiled.source import Source
from tests.envs.compiled.simulators import assert_same_steps, compiled, plain

TEMPLATE = """
import enum, math, random, typing
import numba, numpy as np
from gymnasium import spaces
from sb3_a2c_variants.envs import CompiledEnv

RATE, TABLE = 1.0, np.array([1.0, 2.0])
class Move(enum.IntEnum):
    LEFT = 0
class Costs(typing.NamedTuple):
    order: int
    hold: float
class Tools:
    TAX = 0.5
    def halved(x): return x / 2
@numba.njit
def inner(x, extra=3.0): return x * RATE + extra
@numba.njit
def outer(x): return inner(x) + TABLE[1]
def scaler(factor): return lambda x: factor * x
scaled = scaler(4.0)
def untidy(x):
    return open("prices.csv")

class Base(CompiledEnv):
    def bonus(self, scale=1.0): return 7.0 * scale

class Env(Base):
    observation_space, action_space, state_size = spaces.Box(-9, 9, (2, 2)), spaces.Box(-1, 1, (1, 2)), 4
    def __init__(self):
        self.costs, self.column, self.flag = Costs(2, 0.5), np.arange(6, dtype=np.int16).reshape(3, 2)[:, 1], True
        self.listed, self.chosen, self.nothing = [1.0], inner, None
    def bonus(self, scale=1.0): return Base.bonus(self, scale) + 1
    def observe(self, state): return state.reshape(2, 2).T
    def step_state(self, state, action, rng):
{body}
"""
EVERYTHING = """
state[:] = rng.normal(0, 1, 4).clip(-9, 9)
total = outer(float(action[0, 1])) + scaled(Tools.halved(Tools.TAX)) + self.bonus(scale=2.0) + Move.LEFT.value
total += self.costs.order * self.costs.hold + self.column[2] + self.chosen(1.0) + math.sqrt(rng.gamma(2.0))
return total, self.flag and self.nothing is None and state[0] > 1
"""


def text_of(body):
    return TEMPLATE.format(body=textwrap.indent(body.strip(), " " * 8))


def env_from(text, folder):
    path = folder / f"simulator{len(list(folder.iterdir()))}.py"
    path.write_text(text)
    spec = util.spec_from_file_location("simulator", path)
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module.Env


def test_helpers_closures_classes_and_tuples_mean_what_they_do_in_python(tmp_path):
    kind = env_from(text_of(EVERYTHING), tmp_path)
    assert assert_same_steps(compiled(kind), plain(kind), 40, tolerance=1e-6)[0] > 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("RATE, TABLE = 1.0", "RATE, TABLE = 1.5"),
        ("[1.0, 2.0]", "[1.0, 2.5]"),
        ("LEFT = 0", "LEFT = 1"),
        ("TAX = 0.5", "TAX = 0.6"),
        ("x / 2", "x // 2"),
        ("extra=3.0", "extra=3.5"),
        ("x * RATE + extra", "x * RATE - extra"),
        ("scaler(4.0)", "scaler(5.0)"),
        ("7.0 * scale", "8.0 * scale"),
        ("math.sqrt", "math.log"),
        ("[1.0], inner,", "[1.0], outer,"),
        ("(2, 2).T", "(2, 2)"),
    ],
)
def test_any_edit_changes_the_digest_but_a_comment_does_not(old, new, tmp_path):
    text = text_of(EVERYTHING)
    first, moved, edited = (Source(env_from(x, tmp_path)()) for x in (text, f"# New\n{text}", text.replace(old, new)))
    assert first.digest == moved.digest != edited.digest and first.is_cacheable


def test_a_new_process_loads_the_code_but_never_an_old_version(tmp_path):
    script = text_of("return outer(1.0), False") + textwrap.dedent("""
        import sys
        from sb3_a2c_variants.envs import CompiledVecEnv
        envs = CompiledVecEnv([Env])
        envs.reset()
        print(envs.step(np.zeros(2))[1][0])
        if sys.argv[1:]:
            RATE = float(sys.argv[1])
            print("redefined", file=sys.stderr)
            envs.reset()
            print(envs.step(np.zeros(2))[1][0])
    """)
    rate = float(np.random.default_rng().integers(2, 10**6))  # No earlier run has cached it.
    (tmp_path / "script.py").write_text(script)
    first, second = (
        subprocess.run([sys.executable, tmp_path / "script.py", *more], capture_output=True, text=True, check=True)
        for more in ([], [str(rate)])
    )
    assert first.stdout == "6.0\n" and second.stdout.split() == ["6.0", str(rate + 5)]
    before, after = second.stderr.split("redefined")
    assert "compiling" not in before and "compiling Env" in after


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("self.flag = False\nreturn 0, False", "self.flag = False", "Keep all that changes in `state`"),
        ("return np.random.rand(), False", "np.random.rand()", "global random stream"),
        ("return random.gauss(0, 1), False", "random.gauss", "global random stream"),
        ("x = 1\nreturn self.listed[0], False", "self.listed[0]", "self.listed is a list"),
        ("return self.prise, False", "self.prise", "Env has no attribute 'prise'"),
        ("self.column[0] = 1\nreturn 0, False", "self.column[0] = 1", "an array that is not `state`"),
        ("return self.column[state[0]], False", "self.column[state[0]]", r"Use int\(...\)"),
        ("return untidy(1), False", 'open("prices.csv")', "Untyped global name 'open'"),
        ("import os\nreturn 0, False", "import os", "Numba says: .*IMPORT_NAME"),
        ("return super().bonus(), False", "super().bonus", "Name the class"),
        ("return state.flat[9], False", "state.flat[9]", "Use .ravel"),
        ("return 1.0", "", "step_state.. must return `reward, terminated`"),
    ],
)
def test_code_that_cannot_compile_gets_a_short_error_with_its_line(body, line, cause, tmp_path):
    text = text_of(body)
    with pytest.raises(CompileError, match=cause) as caught:
        compiled(env_from(text, tmp_path))
    number = 1 + text.count("\n", 0, text.index(line))
    assert not line or (f"simulator0.py, line {number}," in str(caught.value) and line in str(caught.value))
    assert len(str(caught.value)) < 600


def test_no_index_reaches_past_an_array_and_no_power_is_rounded_to_zero(tmp_path):
    body = """
far = np.array([0, 40])
if action[0, 0] == 0: return state[far].sum(), False
if action[0, 0] == 1: state[far] = 1.0
if action[0, 0] == 2: return outer(TABLE[far[1]]), False
if action[0, 0] == 3: state[-far[1]] = 1.0
if action[0, 0] == 4: return state.reshape(2, 2)[far[1]][0], False
if action[0, 0] == 5: return state.take(far).sum(), False
return outer(2 ** int(action[0, 1])), False
"""
    envs = compiled(env_from(text_of(body), tmp_path), 1)
    envs.reset()
    for case in range(6):
        with pytest.raises(IndexError):
            envs.step(np.array([case, 0]))
            pytest.fail(f"case {case}")
    with pytest.raises(ValueError, match="negative power"):
        envs.step(np.array([9, -1]))


def test_a_global_array_that_is_edited_in_place_counts_at_once_whatever_its_size(tmp_path):
    kind = env_from(text_of("return TABLE[0] + LARGE[0], False") + "LARGE = np.zeros(125_001)", tmp_path)
    envs, names = compiled(kind, 1), kind.step_state.__globals__
    envs.reset()
    for name, reward in [("LARGE", 11), ("TABLE", 21)]:
        names[name][0] += 10
        assert envs.step(np.zeros(2))[1] == [reward]
