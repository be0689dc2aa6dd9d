"""Whether a loop over `attempts()` will have another turn, which only its bytecode shows."""

from __future__ import annotations

import sys
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dis import Instruction
    from types import CodeType, FrameType

_STARTS, _TURNS = ("GET_ITER", "GET_AITER"), ("FOR_ITER", "GET_ANEXT")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_FORWARD")


def ways_on(attempt: object) -> tuple[bool, bool]:
    """For the `with attempt:` that is ending: whether its loop may go on, and may be left."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code, names = frame.f_code, frame.f_locals
        turns = {
            turn: line
            for turn, (line, targets) in _loops(code).items()
            if any(names.get(name) is attempt for name in targets)
        }
        if turns:
            # Several loops may share a variable, and one in a `finally` is compiled twice.
            own = max((it for it in turns.values() if it <= frame.f_lineno), default=None)
            heads = frozenset(turn for turn, line in turns.items() if own in (line, None))
            return _follow(code, frame.f_lasti, heads)
        frame = frame.f_back
    return True, True


@lru_cache(maxsize=64)
def _steps(code: CodeType) -> list[Instruction]:
    import dis  # Slow to import, and needed only once something has failed.

    return list(dis.get_instructions(code))


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> dict[int, tuple[int, list[str]]]:
    """For each step that takes a loop's next item, its line and the variables that it sets."""
    steps, loops = _steps(code), {}
    for at in (at for at, step in enumerate(steps) if step.opname in _TURNS):
        targets: list[str] = []
        for step in steps[at:]:
            if step.opname.startswith("STORE_"):
                # From 3.13, one instruction may name two variables.
                targets += step.argval if isinstance(step.argval, tuple) else [step.argval]
            elif targets and step.opname != "UNPACK_SEQUENCE":
                break
        line = next(line for _, end, line in code.co_lines() if steps[at].offset < end)
        loops[at] = line or 0, targets
    return loops


@lru_cache(maxsize=256)
def _follow(code: CodeType, offset: int, heads: frozenset[int]) -> tuple[bool, bool]:
    """Whether some way from `offset` leads to the loop's head, and whether one leads out of it."""
    import dis

    steps = _steps(code)
    places = {step.offset: at for at, step in enumerate(steps)}
    # A way that begins the loop anew has left it.
    starts = {
        max((at for at in range(head) if steps[at].opname in _STARTS), default=0) for head in heads
    }
    ways, seen = [max(at for it, at in places.items() if it <= offset)], set()
    goes_on = is_left = False
    while ways:
        if (at := ways.pop()) in seen:
            continue
        seen.add(at)
        step = steps[at]
        if at in heads:
            goes_on = True
        elif at in starts or step.opname.startswith("RETURN_"):
            is_left = True
        elif step.opname not in _RAISES:
            # In 3.10, a SETUP names the handler for an error.
            if step.opcode in (*dis.hasjrel, *dis.hasjabs) and not step.opname.startswith("SETUP_"):
                ways.append(places[step.argval])
            if not step.opname.startswith(_ALWAYS_JUMPS):
                ways.append(at + 1)
    return goes_on, is_left
