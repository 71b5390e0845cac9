"""How a notebook displays a cache."""

import html

from tsplat.cache.settings import CacheSettings
from tsplat.data.datasets import DatasetSubset

_PREVIEW_ITEM_COUNT = 5
_PREVIEW_CHARACTER_COUNT = 80


def render_preview(settings: CacheSettings, subset: DatasetSubset) -> str:
    """Return HTML tables of the cache's settings and of its first items."""
    from tabulate import tabulate

    properties = {
        "model": f"{settings.model} ({settings.n_layers} layers of width {settings.width})",
        "items": f"{len(subset.items):,}, with {sum(len(item.candidates) for item in subset.items):,} candidates",
        "states": settings.describe_states(),
        "options": settings.describe_options(),
        "cache id": settings.id,
    }
    preview = [
        (index, _truncate_text(item.context), _truncate_text(" | ".join(item.candidates)), item.label)
        for index, item in enumerate(subset.items[:_PREVIEW_ITEM_COUNT])
    ]
    title = html.escape(f"Cache of {subset.dataset} {subset.split}")
    property_table = tabulate(properties.items(), tablefmt="html")
    preview_table = tabulate(preview, ["index", "context", "candidates", "label"], "html")
    return f"<p><b>{title}</b></p>{property_table}{preview_table}"


def _truncate_text(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARACTER_COUNT else text[:_PREVIEW_CHARACTER_COUNT] + "..."
