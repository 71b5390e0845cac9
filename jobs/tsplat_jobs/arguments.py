"""The types of the API's arguments, and their validation."""

import functools
import inspect
import os
from annotationlib import ForwardRef
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from tsplat.errors import ConfigurationError


def _parse_list(value: object) -> object:
    """Return `value` as a list. It may be an iterable, a comma-separated string or a single value."""
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",") if entry.strip()]
    entries = value if isinstance(value, Iterable) else [value]
    return [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in entries]


Names = Annotated[list[str], Field(min_length=1), BeforeValidator(_parse_list)]
Indices = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1), BeforeValidator(_parse_list)]
Layers = Annotated[list[int], Field(min_length=1), BeforeValidator(_parse_list)]
Count = Annotated[int, Field(ge=1)]
NonNegative = Annotated[int, Field(ge=0)]


@functools.cache
def _get_adapter(annotation: str, module_name: str) -> TypeAdapter[Any]:
    annotation_type = ForwardRef(annotation, module=module_name).evaluate()
    return TypeAdapter(annotation_type, config=ConfigDict(arbitrary_types_allowed=True))


def validate_arguments[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Convert each call's arguments to their annotated types, and raise `ConfigurationError` for an invalid one.

    The function's annotations must be strings. Its return type is never evaluated, so it need not be imported.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_with_validation(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound_arguments = signature.bind(*args, **kwargs)
        for name, value in bound_arguments.arguments.items():
            if value is signature.parameters[name].default:
                continue
            try:
                adapter = _get_adapter(signature.parameters[name].annotation, function.__module__)
                bound_arguments.arguments[name] = adapter.validate_python(value)
            except ValidationError as error:
                reasons = dict.fromkeys(error_detail["msg"] for error_detail in error.errors())
                raise ConfigurationError(f"{name}: {'; '.join(reasons)}, got {value!r}.") from None
        return function(*bound_arguments.args, **bound_arguments.kwargs)

    return call_with_validation
