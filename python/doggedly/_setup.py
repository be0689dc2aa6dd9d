"""Hands the extension what it needs of the package, and starts watching."""

from . import (
    _bodies,
    _callables,
    _causes,
    _clients,
    _context,
    _databases,
    _decorator,
    _driver,
    _errors,
    _handoff,
    _layers,
    _loops,
    _native,
    _observe,
    _patching,
    _report,
    _sessions,
    _waiting,
    _why,
)

_native.set_up(
    get_scope=_context.scope.get,
    set_scope=_context.scope.set,
    reset_scope=_context.scope.reset,
    get_marked=_context.marked.get,
    get_skipped=_context.skipped.get,
    get_blocks=_context.blocks.get,
    frames=_context.frames,
    wrappers=[*_decorator.WRAPPERS, _handoff.run_handed.__code__],
    unreadable=_patching.unreadable,
    installed=_layers.installed,
    any_spent=_bodies.any_spent,
    observe=_observe.observe,
    observe_unmet=_observe.observe_unmet,
    leave_mark=_why.leave_mark,
    release_locals=_causes.release_locals,
    gave_up=_errors.GaveUp,
    circuit_open=_errors.CircuitOpen,
    queue_error=_errors.QueueError,
    logger=_report.logger,
    event=_report.Event,
    report=_report.report,
    hook_failed=_report.hook_failed,
    is_async=_callables.is_async,
    slot_signal=_waiting.slot_signal,
    drive_from=_driver.drive_from,
    ways_on=_loops.ways_on,
    async_attempts=_driver.AsyncAttempts,
)
_clients.install()
_databases.install()
_handoff.install()
_sessions.install()
