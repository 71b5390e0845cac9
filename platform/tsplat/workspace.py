"""A directory or URL that holds activations, a catalog and detectors."""

from __future__ import annotations

import html
import os
import tomllib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tsplat.catalog import FORMAT_FILE, Catalog
from tsplat.errors import TsplatError, require_known
from tsplat.io.storage import Storage

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

    from tsplat.cache.cache import Cache

DEFAULT_LOCATION = "tsplat-workspace"
_SUMMARY_QUERIES = {
    "Datasets": "SELECT dataset, split, n_items FROM splits ORDER BY ALL",
    "Caches": "SELECT model, prompt, dataset, split, n_items, n_cached, cache_id FROM extractions ORDER BY ALL",
    "Runs": "SELECT model, method, status, count(*) AS n_runs FROM runs GROUP BY ALL ORDER BY ALL",
}


def resolve_location(location: str | os.PathLike[str] | None) -> str:
    """Return `location`, or else `$TSPLAT_WORKSPACE`, or else `DEFAULT_LOCATION`."""
    return os.fspath(location or os.environ.get("TSPLAT_WORKSPACE") or DEFAULT_LOCATION)


class Workspace:
    """An open workspace. `tsplat.open` returns one, and documents the arguments."""

    def __init__(self, location: str | os.PathLike[str] | None = None, *, create: bool = False) -> None:
        self.storage = Storage(resolve_location(location))
        self.catalog = Catalog(self.storage)
        if self.storage.exists(FORMAT_FILE):
            self.catalog.read_format()
        elif create:
            self.catalog.create()
        else:
            raise TsplatError(
                f"There is no workspace at {self.location}. Specify one with --workspace or TSPLAT_WORKSPACE, "
                "or create one with `tsplat extract`."
            )

    def __repr__(self) -> str:
        return f"<Workspace {self.location}>"

    def _repr_html_(self) -> str:
        from tabulate import tabulate

        sections = [f"<p><b>Workspace</b> {html.escape(self.location)}</p>"]
        for title, query in _SUMMARY_QUERIES.items():
            rows = self.catalog.query_rows(query)
            table = tabulate(rows, "keys", "html", disable_numparse=True) if rows else "<p>None</p>"
            sections.append(f"<p><b>{title}</b></p>{table}")
        return "".join(sections)

    @property
    def location(self) -> str:
        """The workspace's absolute path or URL."""
        return self.storage.url

    def sql(self, query: str, *parameters: object) -> pa.Table:
        """Run a query over the catalog's views. Each `?` takes the next parameter."""
        return self.catalog.query(query, *parameters)

    def connect(self) -> duckdb.DuckDBPyConnection:
        """Return a DuckDB connection with the catalog's views. It sees new records, and holds no lock."""
        return self.catalog.connect()

    def activations(
        self,
        model: str,
        dataset: str,
        split: str = "test",
        *,
        limit: int | None = None,
        prompt: str | None = None,
        shots: int | None = None,
        cache: str | None = None,
    ) -> Cache:
        """Open the cached states of one dataset split.

        Args:
            model: The name or directory that was passed to `extract`.
            dataset: The dataset's name.
            split: "train", "val" or "test".
            limit: The size of a sample, as in `extract`. None means the largest requested extraction.
            prompt: Selects among several caches by prompt.
            shots: Selects among several caches by their number of examples.
            cache: Selects among several caches by id or id prefix.

        Raises:
            NotCachedError: Some of the items have not been extracted. The message has the call that extracts them.
            TsplatError: The dataset or split is unknown, or several caches match.
        """
        from tsplat.cache.index import CacheIndex, find_cache
        from tsplat.data.datasets import Datasets
        from tsplat.data.splits import SPLITS
        from tsplat.model.resolution import canonicalize_name

        model_name = canonicalize_name(os.fspath(model), self.model_aliases)
        datasets = Datasets(self.catalog)
        require_known("split", split, SPLITS)
        if dataset not in datasets.records:
            from tsplat.data.benchmarks import BENCHMARKS

            require_known("dataset", dataset, {**datasets.records, **BENCHMARKS})
        settings = find_cache(self.catalog, model_name, [(dataset, split)], prompt, [cache] if cache else [], shots)
        return CacheIndex(self.catalog, settings).open_split(datasets, dataset, split, limit)

    @cached_property
    def model_aliases(self) -> dict[str, str]:
        """The `[models]` table of `tsplat.toml`: aliases of hub ids, or of directories relative to the workspace."""
        if not self.storage.exists("tsplat.toml"):
            return {}
        config_url = f"{self.location}/tsplat.toml"
        try:
            settings = tomllib.loads(self.storage.read_bytes("tsplat.toml").decode("utf-8-sig"))
        except ValueError as error:
            raise TsplatError(f"Cannot read {config_url}: {error}") from error
        aliases = settings.pop("models", {})
        if settings or not isinstance(aliases, dict) or not all(isinstance(source, str) for source in aliases.values()):
            raise TsplatError(
                f'{config_url}: expected only a [models] table of lines like "name" = "hub/id or directory".'
            )
        sources = {}
        for name, source in aliases.items():
            directory = Path(self.storage.root, Path(source).expanduser())
            sources[name] = str(directory) if directory.is_dir() else source
        return sources


WorkspaceLike = Workspace | str | os.PathLike[str] | None


def open_workspace(workspace: WorkspaceLike, *, create: bool = False) -> Workspace:
    """Return `workspace` if it is open already, and otherwise open that location."""
    return workspace if isinstance(workspace, Workspace) else Workspace(workspace, create=create)
