"""A user's own reader class. Its configuration is its source code, so a run records exactly what was trained."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Self

import torch

from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.tree import Selection
from tsplat_readers.learner import Learner
from tsplat_readers.models.custom.local_modules import collect_modules, read_source
from tsplat_readers.models.custom.stored_importer import StoredImporter
from tsplat_readers.models.kind import ScorerKind


@dataclass(frozen=True, kw_only=True)
class CustomConfig:
    name: str
    source: str
    modules: Mapping[str, str] = field(default_factory=dict)
    """The source of each local module that `source` imports, by relative path."""

    @classmethod
    def from_reference(cls, reference: str) -> Self:
        """Read the reader that `reference` names as `file.py:Class`, with its local imports."""
        path, _, name = reference.rpartition(":")
        return cls.from_source(name, read_source(path) or "\n", Path(path).resolve().parent)

    @classmethod
    def from_source(cls, name: str, source: str, directory: Path) -> Self:
        """Configure the class `name` in `source`, whose imports are searched in `directory` and then `sys.path`."""
        config = cls(name=name, source=source, modules=collect_modules(source, directory))
        # Module-level code can extend `sys.path`, so run it and search again. `build_reader` reports its errors.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            config._run_source()
        return replace(config, modules=collect_modules(source, directory))

    @property
    def code_digest(self) -> str:
        """A hash of the reader's file and its local modules."""
        return compute_digest(self.source, self.modules) if self.modules else compute_digest(self.source)

    def build_reader(self, n_layers: int, width: int) -> Learner:
        """Run the stored code and construct the reader. Raises `TsplatError` if either fails."""
        try:
            module = self._run_source()
            if self.name not in vars(module):
                raise NameError(f"its file has no class {self.name!r}")
            reader = getattr(module, self.name)(n_layers, width)
        except Exception as error:
            raise TsplatError(f"Cannot build {self.name}(n_layers, width): {type(error).__name__}: {error}") from error
        if not isinstance(reader, Learner) or not isinstance(getattr(reader, "needs", None), Selection):
            raise TsplatError(f"{self.name} must be a tsplat_readers.learner.Learner that sets `needs` to a Selection.")
        reader.needs = reader.needs.resolve_layers(n_layers)
        return reader

    def _run_source(self) -> ModuleType:
        return StoredImporter(f"tsplat_custom_{self.code_digest}", self.modules).run_reader_file(self.source)


CUSTOM_KIND = ScorerKind(name="custom", scorer_type=Learner, config_type=CustomConfig, methods={})
