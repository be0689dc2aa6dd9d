"""SQLAlchemy's sessions, whose changes wait unseen by the driver and may outlast an attempt."""

from __future__ import annotations

import sys
from itertools import pairwise

from . import _edits
from ._context import failed
from ._native import current_scope
from ._patching import when_imported, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# On an object's state: the attempt that added it last, or None.
_OWNER = "_doggedly_owner"
# On a modified object's state: each attempt that changed it, and None for code outside them.
_EDITORS = "_doggedly_editors"
# On a transaction: the owners of what is lost unless it commits, and the driver cannot attribute.
_UNCOMMITTED = "_doggedly_uncommitted"
# On an object's state: the attempt in or after which a close detached it, unless that added it.
_DETACHED_IN = "_doggedly_detached_in"
# On a transaction: the attempts that have added objects since the last flush, in their order.
_ADDERS = "_doggedly_adders"
# On a session: the failed attempt, if its transaction began between that one and the next.
_BEGUN_AFTER = "_doggedly_begun_after"


def _adding(save: Any) -> Any:
    def wrapper(session: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        scope = vars(state)[_OWNER] = current_scope()
        vars(state).pop(_DETACHED_IN, None)
        result = save(session, state, *args, **kwargs)
        if scope and state.key is None and (transaction := _innermost(session)):
            vars(transaction).setdefault(_ADDERS, {})[scope] = None
        return result

    return wrapper


def _reading(get: Any) -> Any:
    attributes, json = sys.modules["sqlalchemy.orm.attributes"], (dict, list)

    def wrapper(attribute: Any, instance: Any, owner: Any = None) -> Any:
        value = get(attribute, instance, owner)
        if isinstance(value, json) and not attribute.impl.collection and (scope := current_scope()):
            _edits.note(scope, attributes.instance_state(instance), attribute.key, value)
        return value

    return wrapper


def _editing(modify: Any) -> Any:
    def wrapper(state: Any, dict_: Any, attr: Any, *args: Any, **kwargs: Any) -> None:
        is_stored = state.key is not None
        if not (is_stored or (attr is not None and attr.key in dict_)):
            modify(state, dict_, attr, *args, **kwargs)  # As in a constructor.
            return
        scope, was_modified = current_scope(), state.modified
        if scope and not state.session_id and (earlier := vars(state).get(_DETACHED_IN)):
            scope.changes_detached(earlier)
        modify(state, dict_, attr, *args, **kwargs)
        if scope and attr is not None and not attr.collection:
            _edits.note(scope, state, attr.key, dict_.get(attr.key), "is_userland" in kwargs)
        if not is_stored:
            return  # It keeps its values through a rollback.
        if was_modified and (editors := getattr(state, _EDITORS, None)):
            editors.add(scope)
        else:
            setattr(state, _EDITORS, {scope})

    return wrapper


def _innermost(session: Any) -> Any:
    return session.get_nested_transaction() or session.get_transaction()


def _deleting(delete: Any) -> Any:
    def wrapper(session: Any, *args: Any, **kwargs: Any) -> Any:
        result = delete(session, *args, **kwargs)
        _note_uncommitted(session, {current_scope()})
        return result

    return wrapper


def _editors(states: Any) -> set[Any]:
    return {it for state in states for it in getattr(state, _EDITORS, ())}


def _note_uncommitted(session: Any, owners: set[Any]) -> None:
    for it in filter(None, (session.get_transaction(), session.get_nested_transaction())):
        vars(it).setdefault(_UNCOMMITTED, set()).update(owners)


def _flushing(session: Any, *_: object) -> None:
    scope, transaction = current_scope(), _innermost(session)
    notes, states = (
        vars(transaction) if transaction else {},
        [*session._dirty_states, *session._new],
    )
    owners = {vars(state).get(_OWNER) for state in session._new}
    # The caller may flush once the call is over, so each later attempt answers for the one before.
    repeats = [(later, it) for it, later in pairwise(notes.get(_ADDERS, ())) if it in owners]
    repeats += [pair for state in states for pair in _edits.doubled(state)]
    repeats += [(scope, owner) for owner in owners if scope and owner]
    for later, owner in repeats:
        later.sends_write_of(owner, "a SQLAlchemy session")
    notes.pop(_ADDERS, None)
    for state in states:
        _edits.flushed(state, scope)
    if scope:
        _note_uncommitted(session, owners | _editors(session._dirty_states))


def _emptying(expunge_all: Any) -> Any:
    """As on closing. An object keeps its edits, for an attempt that adds it to a session itself."""

    def wrapper(session: Any) -> Any:
        for scope in filter(None, (current_scope(), failed.get())):
            left = [it for it in session.identity_map.all_states() if vars(it).get(_OWNER) != scope]
            for state in left:
                vars(state)[_DETACHED_IN] = scope
            _lose(session, _editors(it for it in left if it.modified))
        return expunge_all(session)

    return wrapper


def _begun(session: Any, transaction: Any) -> None:
    if transaction.parent is None:
        vars(session)[_BEGUN_AFTER] = failed.get()


def _committed(session: Any) -> None:
    if transaction := _innermost(session):
        vars(transaction).pop(_UNCOMMITTED, None)


def _rolled_back(session: Any) -> None:
    _lose(session, _editors(session._dirty_states))


def _ended(session: Any, transaction: Any) -> None:
    _lose(session, vars(transaction).pop(_UNCOMMITTED, ()))


def _dropped(session: Any, state: Any) -> None:
    _lose(session, [vars(state).get(_OWNER)])


def _lose(session: Any, owners: Any) -> None:
    if not owners:
        return
    # A call relies on nothing in a transaction that its own hook has begun.
    before = None if vars(session).get(_BEGUN_AFTER) is failed.get() else failed.get()
    for scope in filter(None, (current_scope(), before)):
        for owner in owners:
            scope.loses_write_of(owner)


def _watch(orm: Any) -> None:
    listen = sys.modules["sqlalchemy.event"].listen
    wrap(orm.Session, "_save_impl", _adding)
    wrap(orm.Session, "_update_impl", _adding)
    wrap(orm.Session, "expunge_all", _emptying)
    wrap(orm.Session, "_delete_impl", _deleting)
    wrap(orm.InstanceState, "_modified_event", _editing)
    wrap(orm.InstanceState, "_expire", _edits.expiring)
    wrap(orm.InstanceState, "_expire_attributes", _edits.expiring_some)
    wrap(orm.InstrumentedAttribute, "__get__", _reading)
    listen(orm.Session, "after_transaction_create", _begun)
    listen(orm.Session, "after_rollback", _rolled_back)
    listen(orm.Session, "before_flush", _flushing)
    listen(orm.Session, "after_commit", _committed)
    listen(orm.Session, "after_transaction_end", _ended)
    listen(orm.Session, "pending_to_transient", _dropped, raw=True)


def install() -> None:
    when_imported("sqlalchemy.orm", _watch)
