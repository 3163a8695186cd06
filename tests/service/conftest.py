import huggingface_hub
import pytest


@pytest.fixture(scope="session")
def smollm2():
    """Its name on the hub. The hub's own client is asked, so that a fault of ours never skips."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json"])
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the hub does not serve {name}: {str(error).splitlines()[0]}")
    return name
