"""The Rust API beside backon, a stack of four crates and tower-resilience; hedging; Redis."""

import bisect
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from bench.harness import RELEASE, ROOT, Table

TARGET = RELEASE.parent / "bench-rust"
PROCESSES = 4


def measure(*arguments: str) -> dict[str, float]:
    lines = subprocess.check_output([TARGET / "release/doggedly-bench", *arguments], text=True)
    pairs = (line.split("\t") for line in lines.splitlines())
    return {name: float(figure) for name, figure in pairs}


def overhead() -> None:
    table = Table("Rust: a call that succeeds at once")
    for case, arguments, peer, target in [
        ("retry alone", ["retry"], "backon", None),
        ("every guard", ["stack", "1"], "backon + 3 crates", 2),
        ("every guard, two threads", ["stack", "2"], "backon + 3 crates", 2),
    ]:
        times = measure(*arguments)
        for mode in ["blocking", "async"]:
            ours, theirs = times[f"ours {mode}"], times[f"peer {mode}"]
            table.row(f"{case}, {mode}", ours, peer, theirs, "ns", target)
    times = measure("tower")
    table.row("tower layer, every guard", times["ours"], "tower-resilience", times["peer"], "ns", 4)


def hedging() -> None:
    table = Table("Rust: hedging at the 97th percentile, when 1% of calls are 50 times slower")
    seen = measure("hedge")
    table.row("99.9th percentile", seen["hedged p99.9"], "no hedging", seen["plain p99.9"], "ms", 5)
    extra = seen["hedged requests"] / seen["plain requests"] - 1
    table.limit("more requests", 100 * extra, "%", at_most=5)


def sharing(table: Table, rate: int) -> None:
    arguments = "share", os.environ["DOGGEDLY_TEST_REDIS"], f"{rate}/s", "6"
    with ThreadPoolExecutor(PROCESSES) as pool:
        runs = [pool.submit(measure, *arguments) for _ in range(PROCESSES)]
    sent = sorted(time for run in runs for time in run.result().values())
    busiest = max(bisect.bisect_left(sent, time + 1) - index for index, time in enumerate(sent))
    used = (len(sent) - 1) / (sent[-1] - sent[0]) / rate
    table.limit(f"{rate}/s: the busiest second", 100 * busiest / rate, "%", at_most=110)
    table.limit(f"{rate}/s: left unused", max(0, 100 - 100 * used), "%", at_most=10)


def main() -> None:
    build = ["cargo", "build", "--quiet", "--release", "--target-dir", str(TARGET)]
    subprocess.run(build, cwd=ROOT / "bench/rust", check=True)
    overhead()
    hedging()
    table = Table(f"Rust: {PROCESSES} processes sharing a rate through Redis")
    for rate in [20, 200, 5000]:
        sharing(table, rate)


if __name__ == "__main__":
    main()
