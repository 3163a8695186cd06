"""A test of every family, shared between make test and make test-slow."""

import pytest

from tests.oracle.tiny_models import FAMILIES


def every_family(quick):
    """Parametrises `family`. Those not in `quick` are marked slow."""
    families = [f if f in quick else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
    return pytest.mark.parametrize("family", families)
