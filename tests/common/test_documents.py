import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_a2c_variants.common.documents import MAX_BYTES, read_file, read_value
from sb3_a2c_variants.common.errors import SettingsError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e5", 100_000),
        ("2.5E+5", 250_000),
        ("100_000", 100_000),
        ("7e-4", 0.0007),
        ("-.5", -0.5),
        ("1.0", 1.0),
        (".inf", float("inf")),
        ("-.Inf", -float("inf")),
        ("1e38", 1e38),
        ("'1e5'", "1e5"),
        ("010", "010"),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("lin_7e-4", "lin_7e-4"),
        ("cosine(0.01, 0)", "cosine(0.01, 0)"),
        ("__import__('os').getcwd()", "__import__('os').getcwd()"),
        ("False", False),
        ("yes", True),
        ("None", None),
        ("[./my_env.py:MyEnv]", ["./my_env.py:MyEnv"]),
        ("{no: 1, 1e3: 2, null: 3}", {"no": 1, "1e3": 2, "null": 3}),
        ("{a: &shared {x: 1, y: 1}, b: {<<: *shared, y: 2}}", {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 2}}),
    ],
)
def test_values_read_as_people_mean_them(text, value):
    read = read_value(text, "test")
    assert read == value and type(read) is type(value)


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**15), 10**15))
def test_any_number_that_python_prints_reads_back(number):
    assert read_value(repr(number), "test") == number


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("é", "e\u0301").encode(),
    ],
    ids=["byte-order mark", "CRLF", "UTF-16", "combining accent"],
)
def test_files_as_editors_save_them(tmp_path, encode):
    (tmp_path / "study.yaml").write_bytes(encode("steps: 1e5\nvariants:\n  entropie élevée: {ent_coef: 1e-2}\n"))
    assert read_file(tmp_path / "study.yaml") == {"steps": 100_000, "variants": {"entropie élevée": {"ent_coef": 0.01}}}


LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(10))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb:\n  c: 1\n  c: 2\n", r"line 4: 'c' is repeated; it is first on line 3"),
        (b"a: 1\nb: [1\n", r"line 3: not valid YAML"),
        (b"a: {ent_coef: linear(0.01, 0)}", r"line 1: a comma ends the value .* in quotes"),
        (b"a: !!python/object/apply:os.getcwd []", "tags"),
        ("a: é".encode("cp1252"), "Save it as UTF-8"),
        (b"a:\n\tb: 1", "line 2: .* Use plain spaces"),
        ("a:\n\xa0\xa0b: 1".encode(), "line 2: .* no-break spaces"),
        (b"", "must hold `key: value`"),
        (b"[a]: 1", "a key must be a name"),
        (b"a: " + b"[" * 50_000, "nested deeper than the limit"),
        (b"a: &a [*a]", "nested deeper than the limit"),
        (LAUGHS.encode(), "more than the limit of 50,000 values"),
        (b"#" * (MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(tmp_path, content, message):
    (tmp_path / "study.yaml").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        read_file(tmp_path / "study.yaml")
