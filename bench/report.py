"""`doggedly report` on a million tries, beside a Python loop that only parses and counts them."""

import collections
import json
import random
import subprocess
import tempfile
from pathlib import Path

from bench.harness import DOGGEDLY, Table, medians, seconds

TRIES = 1_000_000


def write_log(path: Path) -> None:
    rng = random.Random(1)
    with path.open("w") as log:
        for n in range(TRIES):
            failed = rng.random() < 0.2
            record = {
                "time": f"2027-01-02T08:{n // 60_000:02}:{n // 1000 % 60:02}.{n % 1000:03}Z",
                "chain": "target",
                "request_id": f"{n:016x}",
                "endpoint": f"https://api.example.com/v2/{rng.choice(['items', 'users'])}/{n}",
                "filters": {"page": str(n % 50)},
                "status": 503 if failed else 200,
                "error_type": "server" if failed else None,
                "attempt": rng.choice([1, 1, 1, 1, 2]),
                "wait_ms": 750 if failed else 0,
                "result_count": None,
                "elapsed_ms": int(rng.lognormvariate(4, 0.6)),
                "final_state": "retry" if failed else "done",
                "version": 1,
            }
            log.write(json.dumps(record, separators=(",", ":")) + "\n")


def count_in_python(path: Path) -> collections.Counter[str]:
    with path.open() as log:
        return collections.Counter(json.loads(line)["final_state"] for line in log)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "tries.jsonl")
        write_log(log)
        command = [str(DOGGEDLY), "report", str(log), "--html", f"{name}/report.html"]
        contenders = {
            "ours": lambda: seconds(lambda: subprocess.check_output(command)),
            "python": lambda: seconds(lambda: count_in_python(log)),
        }
        took = medians(contenders, rounds=3)
    table = Table("doggedly report")
    table.row(
        "1,000,000 tries, text and HTML",
        took["ours"],
        "json.loads and a Counter",
        took["python"],
        "s",
        2,
    )


if __name__ == "__main__":
    main()
