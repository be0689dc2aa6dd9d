"""Django's ORM. Its errors lead to the driver's, and the driver is watched.

Django keeps a broken connection until the request ends, so every later attempt would fail on it.
And a rollback leaves its objects as they were, so a later attempt would add to their changes.
"""

from __future__ import annotations

import sys
from weakref import WeakKeyDictionary

from .. import _edits
from .._native import current_scope
from .._patching import wrap_when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .._rules import Finding

_SUSPECT = "_doggedly_suspect"


def _error(error: Any) -> Finding:
    # Inside an `atomic` block that is doomed, another attempt could only hide this error.
    connections = sys.modules["django.db"].connections
    aliases = vars(connections).get("settings", ())
    opened = (getattr(connections._connections, alias, None) for alias in aliases)
    if any(it and it.in_atomic_block and it.needs_rollback for it in opened):
        return {"kind": "other"}
    is_closed = "already closed" in str(error) or error.args == (0, "")
    return {"kind": "connection"} if is_closed else {}


RULES: dict[str, Any] = {"django.Error": _error}


def _noting_errors(leave: Any) -> Any:
    def wrapper(self: Any, kind: Any, *exception: Any) -> Any:
        if kind and (scope := current_scope()):
            # Only the connection's own thread may close it, and that need not be the attempt's.
            attributes = vars(self.wrapper)
            scope.at_end(lambda _: attributes.update({_SUSPECT: True}))
        return leave(self, kind, *exception)

    return wrapper


def _replacing_broken(ensure_connection: Any) -> Any:
    def wrapper(self: Any) -> Any:
        # In a transaction, a new connection would let the rest of it commit without the start.
        if (
            vars(self).pop(_SUSPECT, False)
            and self.connection is not None
            and self.autocommit
            and not self.in_atomic_block
            and not self.is_usable()
        ):
            self.close()
        return ensure_connection(self)

    return wrapper


class _Saved:
    """An object's values as attempts have saved them. Apart from it, so that it still pickles."""

    dict: dict[str, Any]


# By the object's `_state`, since the object itself compares by its primary key.
_saved: WeakKeyDictionary[object, _Saved] = WeakKeyDictionary()


def _saving(save_base: Any) -> Any:
    def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
        if scope := current_scope():
            saved = _saved.setdefault(instance._state, _Saved())
            only, values = kwargs.get("update_fields"), vars(instance)
            saved.dict = {
                field.attname: values.get(field.attname)
                for field in instance._meta.concrete_fields
                if not (field.primary_key or field.is_relation) and (not only or field.name in only)
            }
            for name, value in saved.dict.items():
                _edits.note(scope, saved, name, value, is_late=True)
            for later, earlier in _edits.doubled(saved):
                later.sends_write_of(earlier, "a Django object")
            _edits.flushed(saved, None)
        return save_base(instance, *args, **kwargs)

    return wrapper


def _refreshing(refresh_from_db: Any) -> Any:
    def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
        _saved.pop(instance._state, None)
        return refresh_from_db(instance, *args, **kwargs)

    return wrapper


def install() -> None:
    wrap_when_imported("django.db.models.base:Model", _saving, "save_base")
    wrap_when_imported("django.db.models.base:Model", _refreshing, "refresh_from_db")
    wrap_when_imported("django.db.utils:DatabaseErrorWrapper", _noting_errors, "__exit__")
    connection = "django.db.backends.base.base:BaseDatabaseWrapper"
    wrap_when_imported(connection, _replacing_broken, "ensure_connection")
