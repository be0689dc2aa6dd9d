"""What `doggedly run` adds to a command, beside timeout(1), and how fast data passes through it."""

import subprocess
from collections.abc import Callable

from bench.harness import DOGGEDLY, Table, medians, seconds

GIGABYTE = 10**9


def milliseconds(*command: object, piped: bool) -> Callable[[], float]:
    words = [str(word) for word in command]
    if piped:
        return lambda: (
            1000
            * seconds(
                lambda: subprocess.run(words, input=b"hi", stdout=subprocess.PIPE, check=True)
            )
        )
    quiet = subprocess.DEVNULL
    return lambda: (
        1000
        * seconds(
            lambda: subprocess.run(words, stdin=quiet, stdout=quiet, stderr=quiet, check=True)
        )
    )


def throughput(pipeline: str) -> Callable[[], float]:
    command = [
        "bash",
        "-o",
        "pipefail",
        "-c",
        f"head -c {GIGABYTE} /dev/zero | {pipeline} | cat >/dev/null",
    ]
    return lambda: 1000 / seconds(lambda: subprocess.run(command, check=True))


def main() -> None:
    table = Table("doggedly run")
    for case, piped in [("added to `true`", False), ("added to `true` in a pipeline", True)]:
        contenders = {
            "bare": milliseconds("true", piped=piped),
            "ours": milliseconds(DOGGEDLY, "run", "--", "true", piped=piped),
            "timeout": milliseconds("timeout", "10", "true", piped=piped),
        }
        took = medians(contenders, rounds=300)
        table.limit(case, took["ours"] - took["bare"], "ms", at_most=3)
        table.limit("  timeout(1), for scale", took["timeout"] - took["bare"], "ms")

    by_hand = '{ d=$(mktemp -d); tee "$d/in" | cat >"$d/out"; cat "$d/out"; rm -r "$d"; }'
    pipelines = {"ours": f"{DOGGEDLY} run -- cat", "by hand": by_hand, "bare": "cat"}
    speeds = medians({name: throughput(line) for name, line in pipelines.items()}, rounds=3)
    case = "1 GB in and out, both kept"
    table.row(case, speeds["ours"], "tee and temporary files", speeds["by hand"], "MB/s")
    table.row(case, speeds["ours"], "cat, which keeps nothing", speeds["bare"], "MB/s")


if __name__ == "__main__":
    main()
