"""The Python API: one function for each job. `tsplat` exports them, and the command calls them.

Keywords are the command's flags with underscores. A list may also be a comma-separated string. These are common:

- `workspace`: a `Workspace`, a directory or a URL. None means `$TSPLAT_WORKSPACE`, or else `./tsplat-workspace`.
- `executor`: "ray" runs the work on Ray, and "local" in this process.
- `address`: a Ray cluster to join. None means `$RAY_ADDRESS`, or else a private Ray instance on this machine.
- `data_dir`: local benchmark files. None means `$TSPLAT_DATA_DIR`. Missing files are downloaded.
- `progress`: True draws bars, False draws none, and a function is called with each `Progress`.

Invalid arguments raise `ConfigurationError`. Each function imports its job when called, to keep imports fast.
"""

from tsplat_jobs.api.admin import get_status, remove, verify
from tsplat_jobs.api.datasets import audit_length, download, ingest
from tsplat_jobs.api.detectors import export_detector, load_detector, record_scores, score
from tsplat_jobs.api.extraction import extract, unload_model
from tsplat_jobs.api.generation import generate
from tsplat_jobs.api.reports import write_report
from tsplat_jobs.api.training import evaluate, run_study, train_grid

__all__ = [
    "audit_length",
    "download",
    "evaluate",
    "export_detector",
    "extract",
    "generate",
    "get_status",
    "ingest",
    "load_detector",
    "record_scores",
    "remove",
    "run_study",
    "score",
    "train_grid",
    "unload_model",
    "verify",
    "write_report",
]
