"""The values of the catalog's `variant` column that jobs derive. Run ids hash them, so they never change.

Every other value names a change to a method's settings, declared by the method or by a study.
"""

from tsplat_readers.registry import STANDARD_VARIANT

SHUFFLED_LABELS = "shuffled-labels"
"""A run that is trained and validated on random labels."""

_CROSS_MODEL_PREFIX = "trained-on-"


def format_cross_model_variant(trained_model: str, original_variant: str) -> str:
    """Return the variant of a detector that is scored on another model than `trained_model`."""
    suffix = "" if original_variant == STANDARD_VARIANT else f" ({original_variant})"
    return f"{_CROSS_MODEL_PREFIX}{trained_model}{suffix}"


def is_cross_model(variant: str) -> bool:
    return variant.startswith(_CROSS_MODEL_PREFIX)


def format_previous_version_variant(code_digest: str) -> str:
    """Return the variant of a custom reader's run after its code has been edited."""
    return f"version-{code_digest[:8]}"
