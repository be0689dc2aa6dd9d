"""`@doggedly.retry`."""

from __future__ import annotations

from functools import partial, update_wrapper
from types import AsyncGeneratorType, FunctionType, GeneratorType, MethodType

from ._native import Policy, Retrier, now
from ._trace import ASYNC_GENERATOR, COROUTINE, GENERATOR
from ._waiting import drive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar, overload

    from typing_extensions import Unpack

    from ._options import RetryOptions

    F = TypeVar("F", bound=Callable[..., Any])

    @overload
    def retry(
        policy: Policy | None = None, /, **options: Unpack[RetryOptions]
    ) -> Callable[[F], F]: ...
    @overload
    def retry(function: F, /, **options: Unpack[RetryOptions]) -> F: ...
    def retry(target: Any = None, /, **options: Any) -> Any: ...

else:

    def retry(target=None, /, **options):
        """Retries a function, a coroutine function, a method or a callable object.

        Use it bare, or with a `Policy` and any of a policy's keys, which override it. By default
        a transient failure is tried 4 times, with waits of up to 1, 2 and 4 seconds.

        on          exception types, or a predicate, in place of the built-in classifier
        until       a predicate that the result must meet
        fallback    gives the result when the policy is spent or a guard refuses
        upstream    the `Upstream` whose guards the calls share
        hedge       for coroutines: a delay or a percentile ("p95") after which to start a second
        on_retry    is called with an `Event` before each wait
        on_give_up  is called with an `Event` at the end of a call that failed
        name        what to call it in logs, in place of the function's name
        """
        _refuse_unfit_callbacks(options)
        if target is None or isinstance(target, Policy):
            return partial(_decorate, Retrier.for_function(target, options), options)
        return _decorate(Retrier.for_function(None, options), options, target)


_NO_GENERATORS = (
    "a generator cannot be retried, since its caller would see items twice; "
    "retry each step inside it, or the function that consumes it"
)


def _decorate(retrier: Retrier, options: dict[str, Any], function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(retrier, options, function.__func__))
    _refuse_unless_retriable(function)
    core = _core(function)
    name = getattr(core, "__qualname__", type(core).__qualname__)
    retrier = retrier.named(f"{getattr(core, '__module__', None)}.{name}")
    if options.get("hedge") is not None:
        wrapper = _wrap_hedged(retrier, function)
    elif is_async(function):
        wrapper = _wrap_async(retrier, function)
    else:
        refuse_async_callbacks(options)
        wrapper = _wrap(
            retrier, _refusing_generators(function) if _wraps_generator(function) else function
        )
    # A callable object's attributes are its state, of which a copy would go stale.
    copied = ("__dict__",) if isinstance(function, FunctionType) else ()
    return update_wrapper(wrapper, function, updated=copied)


_ARGUMENT_OF = {
    "on": "error",
    "until": "result",
    "fallback": "error",
    "on_retry": "event",
    "on_give_up": "event",
}


def _refuse_unfit_callbacks(options: dict[str, Any]) -> None:
    """Most are first called during an outage, which is too late to learn that they cannot be."""
    for name, callback in options.items():
        argument = _ARGUMENT_OF.get(name)
        if not argument or not callable(callback) or (name == "on" and isinstance(callback, type)):
            continue
        if not _takes_one_argument(callback):
            raise TypeError(f"{name}: it must take one argument, as in `lambda {argument}: ...`")


def _takes_one_argument(function: Any) -> bool:
    code = function.__code__ if isinstance(function, FunctionType) else None
    if code and code.co_argcount == 1 and not code.co_kwonlyargcount:
        return True
    import inspect  # Slow to import, and seldom needed.

    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-ins have no signature.
    return True


def _refuse_unless_retriable(function: object) -> None:
    if isinstance(function, type) and issubclass(function, BaseException):
        raise TypeError(f"to retry an exception, write retry(on={function.__name__})")
    if isinstance(function, type):
        raise TypeError("retry would replace the class by a function; put it on a method instead")
    if isinstance(function, int):
        raise TypeError(f"to set the number of tries, write retry(attempts={function})")
    if not callable(function):
        raise TypeError(f"retry takes a function or a Policy, not {type(function).__name__}")
    is_manager = getattr(function, "__globals__", {}).get("__name__") == "contextlib"
    if _is_generator(function) or (is_manager and _wraps_generator(function)):
        raise TypeError(_NO_GENERATORS)


def _is_generator(function: object) -> bool:
    return bool(_flags(function) & (GENERATOR | ASYNC_GENERATOR))


def _wraps_generator(function: object) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return isinstance(inner, FunctionType) and (_is_generator(inner) or _wraps_generator(inner))


def _refusing_generators(function: Any) -> Any:
    """Only its result shows whether a wrapper consumes the generator inside it or passes it on."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, (GeneratorType, AsyncGeneratorType)):
            raise TypeError(_NO_GENERATORS)
        return result

    return checked


def _core(function: Any) -> Any:
    while isinstance(function, (partial, MethodType)):
        function = function.func if isinstance(function, partial) else function.__func__
    return function


def _flags(function: object) -> int:
    core = _core(function)
    code = getattr(core, "__code__", None) or getattr(type(core).__call__, "__code__", None)
    flags = getattr(code, "co_flags", 0)
    return flags if isinstance(flags, int) else 0


def is_async(function: object) -> bool:
    """Unlike `inspect.iscoroutinefunction`, this knows an object with an `async def __call__`."""
    return bool(_flags(function) & COROUTINE)


def refuse_async_callbacks(options: dict[str, Any]) -> None:
    for name in ("fallback", "on_retry", "on_give_up"):
        if is_async(options.get(name)):
            raise TypeError(f"{name} is async, which only asynchronous work can await")


def _wrap(retrier: Retrier, function: Any) -> Any:
    run = retrier.run

    def retried(*args: Any, **kwargs: Any) -> Any:
        return run(function, args, kwargs)

    return retried


def _wrap_hedged(retrier: Retrier, function: Any) -> Any:
    from ._hedge import race

    if not is_async(function):
        raise TypeError("hedge: only an async function can be hedged, since the loser is cancelled")

    async def retried(*args: Any, **kwargs: Any) -> Any:
        call = retrier.start()
        return await drive(call, race, (call, partial(function, *args, **kwargs)), {})

    return retried


def _wrap_async(retrier: Retrier, function: Any) -> Any:
    async def retried(*args: Any, **kwargs: Any) -> Any:
        return await drive(retrier.start(), function, args, kwargs)

    # With no guard, time limit or `until`, there is nothing to decide before a failure.
    async def retried_lazily(*args: Any, **kwargs: Any) -> Any:
        started = now()
        try:
            return await function(*args, **kwargs)
        except Exception as error:
            call = retrier.start_with_failure(started, error)
        return await drive(call, function, args, kwargs)

    return retried_lazily if retrier.is_plain else retried
