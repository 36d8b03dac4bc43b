"""What the plugin's parts leave for each other on pytest's objects."""

from typing import Any

import pytest

from parcheck.plugin.options import Settings

SETTINGS = pytest.StashKey[Settings]()  # on the config
ON_RANK = pytest.StashKey[bool]()  # on the config
CONTEXT = pytest.StashKey[Any]()  # on the item that a rank is running
