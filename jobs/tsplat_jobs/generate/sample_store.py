"""Keeps sampled answers in the workspace, so that an interrupted, extended or regraded job samples nothing twice."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import PurePosixPath

from tsplat.io.hashing import compute_digest
from tsplat.io.storage import Storage
from tsplat.model.generation import Sample

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleStore:
    """One directory for each set of settings, with a JSON file for each batch, named by the hash of its content."""

    storage: Storage
    generation_id: str

    @property
    def directory(self) -> str:
        return f"generations/{self.generation_id}"

    def load_samples(self) -> dict[str, list[Sample]]:
        """Return the stored samples by question. A corrupt file is skipped, so its questions are sampled again."""
        samples_by_question = {}
        for path in self.storage.list_files(self.directory, ".json"):
            content = self.storage.read_bytes(path).decode(errors="replace")
            if compute_digest(content) != PurePosixPath(path).stem:
                logger.warning("Skipped: %s/%s does not match its checksum.", self.storage.url, path)
                continue
            for question, samples in json.loads(content).items():
                samples_by_question[question] = [Sample(*fields) for fields in samples]
        return samples_by_question

    def save_samples(self, samples_by_question: Mapping[str, Sequence[Sample]]) -> None:
        """Add one file, atomically."""
        content = json.dumps(
            {question: list(map(astuple, samples)) for question, samples in samples_by_question.items()}
        )
        self.storage.publish(f"{self.directory}/{compute_digest(content)}.json", content.encode())
