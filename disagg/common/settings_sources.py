"""Merges the settings of a YAML file and of flags."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from disagg.common.errors import ConfigError
from disagg.common.settings_base import flag
from disagg.common.settings_file import read_settings
from disagg.common.spellings import Fields, Note, silent, translate

T = TypeVar("T")


class Given:
    """The values that were given, by setting. A flag overrides the file, under any of its names."""

    def __init__(
        self, fields: Fields, file: Path | None, flags: Mapping[str, Any], note: Note = silent
    ) -> None:
        present = {name: value for name, value in flags.items() if value not in (None, (), [])}
        in_file = translate(read_settings(file, fields), fields, note)
        merged = in_file | translate(present, fields, note)
        self.in_file = {setting: value for setting, (_, value) in in_file.items()}
        self.values = {setting: value for setting, (_, value) in merged.items()}
        self._names = {setting: name for setting, (name, _) in merged.items()}

    def build(self, config: Callable[..., T]) -> T:
        """Validates the values. An error names a flag as it was given."""
        try:
            return config(**self.values)
        except ConfigError as error:
            subject, _, rest = str(error).partition(" ")
            name = self._names.get(subject.removeprefix("--").replace("-", "_"))
            raise ConfigError(f"{flag(name) if name else subject} {rest}") from None
