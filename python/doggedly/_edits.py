"""The values of an ORM's objects, which keep a failed attempt's change for the next to add to.

JSON is changed in place, and SQLAlchemy hears of that only afterwards. So what an attempt finds is
copied when it first reads or sets it.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ._native import Scope

# On an object's state: the history of each attribute, until that expires.
_HISTORIES = "_doggedly_histories"
# For a value that was changed before it could be copied. It differs from every number.
_UNSEEN = float("nan")

_SEQUENCES = (str, bytes, list)


class _Finding:
    """What an attempt found in an attribute, or with `is_late` had made of it."""

    __slots__ = ("is_late", "scope", "value")

    def __init__(self, scope: Scope, value: object, is_late: bool) -> None:
        self.scope, self.is_late = scope, is_late
        try:
            self.value = _copy(value)
        except RecursionError:
            self.value = _UNSEEN


class _History:
    """The first finding in a call, which spans the calls inside it, and the latest."""

    __slots__ = ("first", "last", "repeats")

    def __init__(self, finding: _Finding) -> None:
        self.first = self.last = finding
        #: Each attempt that came upon what a failed one had left, after that one.
        self.repeats: list[tuple[_Finding, _Finding]] = []

    def add(self, finding: _Finding) -> None:
        scope = finding.scope
        earlier = dict.fromkeys((self.first, self.last))
        self.repeats += [(it, finding) for it in earlier if scope.repeats(it.scope)]
        if not scope.shares_call_with(self.first.scope):
            self.first = finding
        self.last = finding


def note(scope: Scope, state: Any, name: str, value: object, is_late: bool = False) -> None:
    """Notes what an attempt finds in an attribute. `is_late` says that it has changed it."""
    histories = vars(state).setdefault(_HISTORIES, {})
    if (history := histories.get(name)) is None:
        histories[name] = _History(_Finding(scope, value, is_late))
    elif history.last.scope is not scope:
        history.add(_Finding(scope, value, is_late))


def doubled(state: Any) -> Iterator[tuple[Scope, Scope]]:
    """Each attempt whose change lies on top of a failed one's, and that one."""
    for name, history in vars(state).get(_HISTORIES, {}).items():
        for earlier, later in history.repeats:
            found, left = (
                (_UNSEEN, earlier.value) if earlier.is_late else (earlier.value, later.value)
            )
            if _adds_up(found, left, state.dict.get(name, later.value)):
                yield later.scope, earlier.scope


def flushed(state: Any, scope: Scope | None) -> None:
    """Only the call itself may yet add to what its failed attempts have left."""
    for history in vars(state).get(_HISTORIES, {}).values():
        history.repeats = [it for it in history.repeats if scope and scope.repeats(it[0].scope)]


def expiring(expire: Any) -> Any:
    def wrapper(state: Any, *args: Any, **kwargs: Any) -> Any:
        vars(state).pop(_HISTORIES, None)
        return expire(state, *args, **kwargs)

    return wrapper


def expiring_some(expire: Any) -> Any:
    def wrapper(state: Any, dict_: Any, *args: Any, **kwargs: Any) -> None:
        expire(state, dict_, *args, **kwargs)
        histories = vars(state).get(_HISTORIES, {})
        for name in histories.keys() - dict_.keys():
            del histories[name]

    return wrapper


def _copy(value: object) -> object:
    if isinstance(value, dict):
        return {key: _copy(it) for key, it in value.items()}
    return [_copy(it) for it in value] if isinstance(value, list) else value


def _adds_up(first: Any, second: Any, third: Any) -> bool:
    """`balance -= 10` and `log += line` do, over two attempts. A status set again does not."""
    from numbers import Number  # Not at the top, since every program imports this module.

    if isinstance(second, dict) and isinstance(third, dict):
        return any(_adds_up(_part(first, key), it, third.get(key)) for key, it in second.items())
    if isinstance(second, list) and isinstance(third, list) and len(second) == len(third):
        return any(_adds_up(_part(first, at), it, third[at]) for at, it in enumerate(second))
    if isinstance(second, _SEQUENCES):
        start = second[:0] if first is None or first is _UNSEEN else first
        return _extends(start, second) and _extends(second, third)
    if not all(isinstance(it, Number) for it in (0 if first is None else first, second, third)):
        return False
    # A number that was missing counts from zero, but an id that is merely set anew does not.
    return bool(second != third and (third == 2 * second if first is None else first != second))


def _part(whole: Any, key: Any) -> Any:
    if isinstance(whole, dict):
        return whole.get(key)
    if isinstance(whole, list) and key in range(len(whole)):
        return whole[key]
    return whole if whole is _UNSEEN else None


def _extends(part: Any, whole: Any) -> bool:
    is_longer = all(isinstance(it, _SEQUENCES) for it in (part, whole)) and len(part) < len(whole)
    return is_longer and part in (whole[: len(part)], whole[len(whole) - len(part) :])
