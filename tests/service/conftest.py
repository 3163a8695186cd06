import pytest

from tests.support.hub import require_on_hub


@pytest.fixture(scope="session")
def smollm2():
    """Its name on the hub."""
    require_on_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    return name
