"""Runs the named benchmarks, or all: every bench/NAME.py but this file and the harness."""

import subprocess
import sys
from pathlib import Path


def main(names: list[str]) -> None:
    here = Path(__file__).parent
    known = sorted({path.stem for path in here.glob("*.py")} - {"__init__", "run", "harness"})
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark named {', '.join(unknown)}; there are: {', '.join(known)}")
    # As `-m bench.NAME`, a benchmark called queue.py or http.py hides no standard module.
    failed = [
        name
        for name in names or known
        if subprocess.run([sys.executable, "-m", f"bench.{name}"], cwd=here.parent).returncode
    ]
    if failed:
        sys.exit(f"failed to run: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
