"""Lets `flax.serialization` save the weight classes, without importing Flax."""

import dataclasses
import functools
import importlib.machinery
import sys
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

_MODULE = "flax.serialization"
_classes: list[type] = []


def serializable(cls: T) -> T:
    """Registers a dataclass with Flax: now if that is imported, and else once it is."""
    _classes.append(cls)
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    elif _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)
    return cls


class _AfterImport:
    """Flax looks a class up in a plain table, so a class has no moment to register but this."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register(module)

            loader.exec_module = execute_and_register
        return spec


def _register(flax: Any) -> None:
    for cls in _classes:
        if not flax.is_serializable(cls):
            save, restore = functools.partial(_save, flax), functools.partial(_restore, flax)
            flax.register_serialization_state(cls, save, restore)


def _save(flax: Any, weights: Any) -> dict[str, Any]:
    """Keeps the static fields too, so that weights cannot come back in another convention."""
    fields = dataclasses.fields(weights)
    return {field.name: flax.to_state_dict(getattr(weights, field.name)) for field in fields}


def _restore(flax: Any, target: Any, state: dict[str, Any]) -> Any:
    fields = dataclasses.fields(target)
    if set(state) != {field.name for field in fields}:
        raise ValueError(
            f"{type(target).__name__} has the fields {[field.name for field in fields]}, but the "
            f"state at {flax.current_path()} has {list(state)}; restore it into its own class"
        )

    def restored(field: Any) -> Any:
        like, value = getattr(target, field.name), state[field.name]
        # A checkpoint may bring a number back as an array, which cannot be static.
        if field.metadata.get("static"):
            return value.item() if hasattr(value, "item") else value
        return value if value is None else flax.from_state_dict(like, value, field.name)

    return dataclasses.replace(target, **{field.name: restored(field) for field in fields})
