"""Finds a model for a fleet: the one that it starts with, or the next in a rollout."""

from pathlib import Path

from disagg.common import hub
from disagg.common.settings import ServeConfig
from disagg.v1.controller_pb2 import Model, ModelFiles


def describe_model(config: ServeConfig, folder: Path, files: ModelFiles) -> Model:
    """`config` and `folder` are from `hub.pin`."""
    return Model(
        source=config.model,
        revision=config.revision,
        folder=str(folder),
        names=config.served_model_name or [config.model],
        digest=files.digest,
    )


def find_next_model(config: ServeConfig) -> tuple[Model, ModelFiles]:
    """Runs in the controller. It loads the tokenizer and template as each gateway will have to, and
    leaves the weights for the workers to download."""
    from disagg.gateway.model_info import load_model_info  # slow, and few controllers come here

    config, folder = hub.pin(config, weights=False)
    files = load_model_info(folder, config)[1]
    return describe_model(config, folder, files), files
