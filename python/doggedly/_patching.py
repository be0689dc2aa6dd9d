"""Wraps functions of other libraries, now or when they are imported. It imports none of them."""

from __future__ import annotations

import os
import sys
from _thread import RLock
from functools import update_wrapper

from ._callables import is_async

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextvars import Token
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Install = Callable[[Any], object]

# The clients that were imported in a version that cannot be watched, and what was missing.
unreadable: dict[str, Exception] = {}

_installs: dict[str, list[tuple[Install, bool]]] = {}

# Of two threads that wrap one function at once, one would undo the other's work.
_wrapping = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wrapping.acquire,
        after_in_parent=_wrapping.release,
        after_in_child=_wrapping.release,
    )


def reset_in_task(token: Token[Any]) -> None:
    """Resets the variable that an async wrapper set for the call that it wraps."""
    try:  # noqa: SIM105
        token.var.reset(token)
    except ValueError:
        pass  # A task that never ended is collected in another context.


def when_imported(name: str, install: Install, *, required: bool = True) -> None:
    """Calls `install(module)`. If a required one does not fit the module, no retry is safe."""
    if not _installs:
        sys.meta_path.insert(0, _finder)
    _installs.setdefault(name, []).append((install, required))
    if sys.modules.get(name) is not None:
        __import__(name)  # Waits for a thread that is still importing it.
        _install(name, install, required)


def _install(name: str, install: Install, required: bool) -> None:
    try:
        install(sys.modules[name])
    except (AttributeError, ImportError) as missing:
        if required:
            unreadable[name.partition(".")[0]] = missing


def wrap(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Puts `make(original)` in place of a function, unless that has been done."""
    with _wrapping:
        original = getattr(owner, name)
        is_classmethod = isinstance(vars(owner).get(name), classmethod)
        function = original.__func__ if is_classmethod else original
        made_by = getattr(function, "_doggedly_wrappers", ())
        if make.__qualname__ in made_by:
            return
        wrapper: Any = update_wrapper(make(function), function)
        wrapper._doggedly_wrappers = (*made_by, make.__qualname__)
        if is_async(function) and not is_async(wrapper):
            _mark_as_async(wrapper)
        setattr(owner, name, classmethod(wrapper) if is_classmethod else wrapper)


def _mark_as_async(wrapper: Any) -> None:
    """For one that returns the original's coroutine, so that a mock of it can be awaited too."""
    if sys.version_info >= (3, 12):
        __import__("inspect").markcoroutinefunction(wrapper)
    elif coroutines := sys.modules.get("asyncio.coroutines"):
        wrapper._is_coroutine = coroutines._is_coroutine


def wrap_when_imported(
    path: str, make: Callable[[Any], Any], *names: str, required: bool = False
) -> None:
    """`wrap`, for the functions of `module` or `module:Class`."""
    module, _, cls = path.partition(":")

    def install(found: ModuleType) -> None:
        for name in names:
            wrap(getattr(found, cls) if cls else found, name, make)

    when_imported(module, install, required=required)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _installs:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _Loader(spec)
                found: ModuleSpec = spec
                return found
        return None


class _Loader:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if self._spec.name in sys.modules:
            for install, required in _installs[self._spec.name]:
                _install(self._spec.name, install, required)


_finder = _Finder()
