import configparser
import re
from pathlib import Path

import pytest

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.extras import require_extra

ROOT = Path(__file__).parents[2]


def test_a_missing_extra_gets_the_command_that_installs_it():
    require_extra("video", "MP4", "json")
    with pytest.raises(SettingsError, match=r'^MP4 needs .*: pip install "\.\[video\]"$'):
        require_extra("video", "MP4", "json", "absent_module")


def test_every_extra_that_a_message_names_exists():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    source = "".join(path.read_text() for path in (ROOT / "sb3_a2c_variants").rglob("*.py"))
    named = set(re.findall(r'_extra\(\s*"(\w+)"', source))
    assert {"ray", "video"} <= named <= set(config["options.extras_require"])
