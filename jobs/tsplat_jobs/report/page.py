"""Writes the report: one HTML page that opens offline, and a file for each table and plot."""

import base64
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from tsplat.errors import TsplatError
from tsplat.io.provenance import get_code_version, get_utc_now
from tsplat.io.storage import Storage
from tsplat.workspace import Workspace
from tsplat_jobs.report.formats import render_csv, render_plot
from tsplat_jobs.report.latex import render_latex
from tsplat_jobs.report.sections import Section, build_sections, format_report_command
from tsplat_jobs.results.caches import choose_caches
from tsplat_jobs.results.outputs import Plot

logger = logging.getLogger(__name__)

_SUBDIRECTORIES = ("figures", "tables")
_MANIFEST = ".tsplat-report"
"""Lists the files that reports have written to a directory. No other file is overwritten or deleted."""


def write_report(
    workspace: Workspace,
    out: str | os.PathLike[str] | None = None,
    *,
    prompt: str | None = None,
    cache: str | Sequence[str] | None = None,
) -> str:
    """Write the report from the catalog alone, replacing an earlier report in `out`.

    The report covers one cache of each model, by default the one that `results` shows, and lists the other caches.
    `prompt` and `cache` do not change which cache `results` shows.

    Args:
        workspace: The workspace to report.
        out: The output directory or URL. The default is `report` in the workspace.
        prompt: Report the caches that have this prompt.
        cache: Report the caches that have this id, or one of these ids. A prefix of an id is enough.

    Returns:
        The path or URL of `index.html`.

    Raises:
        TsplatError: `prompt` and `cache` match no cache with results, or several caches of one model; or a file in
            `out` that no report wrote would be overwritten.
    """
    choice = choose_caches(workspace.catalog, prompt, [cache] if isinstance(cache, str) else cache or ())
    storage = Storage(os.fspath(out or f"{workspace.location}/report"))
    _replace_files(storage, _render_files(build_sections(workspace.catalog, choice)))
    for omitted_cache in choice.omitted:
        logger.info(
            "The report leaves out cache %s. To report it: %s",
            omitted_cache,
            format_report_command(workspace.catalog, omitted_cache),
        )
    return f"{storage.url}/index.html"


def _render_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """Return the content of each file of the report, by relative path."""
    contents: dict[str, bytes] = {}
    images: dict[str, str] = {}
    for section in sections:
        for index, output in enumerate(section.outputs, 1):
            name = f"{section.name}-{index}"
            if isinstance(output, Plot):
                files = render_plot(output)
                contents |= {f"figures/{name}.{extension}": content for extension, content in files.items()}
                images[name] = base64.b64encode(files["svg"]).decode()
            else:
                contents[f"tables/{name}.csv"] = render_csv(output).encode()
                contents[f"tables/{name}.tex"] = render_latex(output, name).encode()
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    page = template.render(sections=sections, images=images, version=get_code_version(), date=get_utc_now().date())
    return contents | {"index.html": page.encode()}


def _replace_files(storage: Storage, contents: Mapping[str, bytes]) -> None:
    previous_paths = set(storage.read_bytes(_MANIFEST).decode().splitlines()) if storage.exists(_MANIFEST) else set()
    for path in contents:
        if path not in previous_paths and storage.exists(path):
            raise TsplatError(f"{storage.url}/{path} is not from an earlier report. Choose another --out.")
    storage.publish(_MANIFEST, "\n".join(sorted({*previous_paths, *contents})).encode())
    storage.write_files(contents)
    existing_paths = [path for directory in _SUBDIRECTORIES for path in storage.list_sizes(directory)]
    storage.delete([path for path in existing_paths if path in previous_paths and path not in contents])
