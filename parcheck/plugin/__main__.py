"""pytest, for the controller that rank 0 starts under torchrun."""

import sys

import pytest

from parcheck.plugin import pyproject

pyproject.allow_bom()
sys.exit(pytest.main())
