"""A batch under mixed faults, killed again and again: nothing may be lost, and nothing come twice.

Arguments: the number of jobs (100,000), and of kills (one for every 10,000 jobs, at least 10).
"""

import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from bench.harness import DIRECT, DOGGEDLY, Table, flaky

SLOTS = 64
POST_EVERY = 10
FAULTS = {
    "fail": 0.1,
    "stray_429": 0.002,
    "outages": [{"at": 2, "lasts": 2}],
    "log": False,
}


def stats(url: str) -> dict[str, int]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/_flaky/stats") as answer:
        counts: dict[str, int] = json.load(answer)
    return counts


def soak(home: Path, url: str, jobs: int, kills: int) -> None:
    with (home / "jobs.jsonl").open("w") as file:
        for job in range(jobs):
            method = "GET" if job % POST_EVERY else "POST"
            print(json.dumps({"id": job, "url": f"{url}/job/{job}", "method": method}), file=file)
    command = [str(DOGGEDLY), "batch", "jobs.jsonl", "-c", str(SLOTS), "--wait", "50ms"]
    command += ["--attempts", "20", "--summary", "summary.json"]

    start, chance, killed = time.perf_counter(), random.Random(1), 0
    for answered in sorted(chance.randrange(jobs * 9 // 10) for _ in range(kills)):
        with subprocess.Popen(command, cwd=home, env=DIRECT, stderr=subprocess.DEVNULL) as run:
            # A kill whose turn has already come strikes during start-up.
            time.sleep(chance.uniform(0, 0.05))
            while stats(url)["ok"] < answered and run.poll() is None:
                time.sleep(0.005)
            killed += run.poll() is None
            run.kill()
    last = subprocess.run(command, cwd=home, env=DIRECT, capture_output=True, text=True)
    assert last.returncode in (0, 1), last.stderr
    elapsed = time.perf_counter() - start

    endings = [0] * jobs
    with (home / "jobs.results.jsonl").open() as lines:
        for result in map(json.loads, lines):
            assert result["json"]["path"] == f"/job/{result['id']}", result
            endings[int(result["id"])] += 1
    listing = [str(DOGGEDLY), "failed", "list", "--json", "--state", "jobs.results.jsonl.state"]
    for failure in map(json.loads, subprocess.check_output(listing, cwd=home).splitlines()):
        # Only a POST that may have been applied has a reason to fail here.
        assert failure["reason"] == "unsafe" and int(failure["id"]) % POST_EVERY == 0, failure
        endings[int(failure["id"])] += 1

    summary, served = json.loads((home / "summary.json").read_text()), stats(url)
    lost, twice = endings.count(0), sum(count > 1 for count in endings)
    table = Table(f"A soak of {jobs:,} jobs, 10% of answers failing, {killed} kills")
    table.limit("lost", lost, "jobs", 0)
    table.limit("ended twice", twice, "jobs", 0)
    repeated = (served["ok"] - summary["done"]) / max(killed, 1)
    table.limit("good answers lost to a kill", repeated, "a kill", 2 * SLOTS)
    table.limit("sent but not counted", max(served["requests"] - summary["requests"], 0), "", 0)
    table.limit("time", elapsed, "s")
    assert (lost, twice, summary["pending"]) == (0, 0, 0)


def main() -> None:
    jobs = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    kills = int(sys.argv[2]) if len(sys.argv) > 2 else max(10, jobs // 10_000)
    with flaky(FAULTS) as url, tempfile.TemporaryDirectory() as home:
        soak(Path(home), url, jobs, kills)


if __name__ == "__main__":
    main()
