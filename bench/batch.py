"""A durable batch beside curl, against nginx on loopback; then its other shapes and sizes."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from bench.harness import DOGGEDLY, RELEASE, Table, curl, free_port, medians, nginx

SLOTS = "64"
LARGE = 100_000
HUGE = 1_000_000
REFUSALS = "location /missing/ { return 404 'no'; } location /busy/ { return 409 'later'; }"
DIRECT = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(command: list[str | Path], directory: Path, status: int = 0) -> Cost:
    """Runs a command to its end, with its stdout in a file."""
    with (directory / "stdout").open("wb") as out, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=DIRECT, stdout=out, stderr=errors)
        _, ended, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(ended)
        if process.returncode != status:
            errors.seek(0)
            raise RuntimeError(f"{command} exited {process.returncode}: {errors.read().decode()}")
    return Cost(elapsed, usage.ru_maxrss / 1000)


@contextlib.contextmanager
def flaky(config: Mapping[str, object]) -> Iterator[str]:
    """Yields the URL of a misbehaving server, which ends when its stdin closes."""
    command = [str(RELEASE / "doggedly-flaky"), json.dumps(config)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        yield server.stdout.readline().decode().strip()


def lines_of(path: Path) -> Iterator[str]:
    """Never the whole file at once: a child's peak memory starts from this process's."""
    with path.open(encoding="utf-8") as lines:
        yield from (line.rstrip("\n") for line in lines)


def count_lines(path: Path) -> int:
    return sum(1 for _ in lines_of(path))


class Bench:
    def __init__(self, home: Path, url: str) -> None:
        self.home, self.url, self.out = home, url, home / "out"

    def write(self, name: str, lines: Iterable[str]) -> Path:
        with (self.home / name).open("w", encoding="utf-8") as file:
            file.writelines(line + "\n" for line in lines)
        return self.home / name

    def urls(self, jobs: int, path: str = "/items/") -> Path:
        return self.write("urls.txt", (f"{self.url}{path}{job}" for job in range(jobs)))

    def clean(self) -> Path:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        os.sync()  # One contender must not pay for writing back another's files.
        return self.out

    def batch(self, source: Path, *flags: str, status: int = 0) -> Cost:
        command: list[str | Path] = [DOGGEDLY, "batch", source, "-o", "results.jsonl", *flags]
        return measure(command, self.out, status)

    def fresh_batch(self, source: Path, jobs: int, *flags: str) -> Cost:
        self.clean()
        cost = self.batch(source, *flags)
        assert count_lines(self.out / "results.jsonl") == jobs
        return cost

    def rate(self, source: Path, jobs: int, *flags: str, rounds: int = 3) -> float:
        def once() -> float:
            return jobs / self.fresh_batch(source, jobs, *flags).seconds

        return medians({"ours": once}, rounds)["ours"]

    def curl(self, config: Path, jobs: int, *flags: str) -> float:
        command: list[str | Path] = [curl(), "-sS", "--fail", "--parallel", "--parallel-max", SLOTS]
        cost = measure([*command, *flags, "-K", config], self.clean())
        assert sum(path.stat().st_size for path in self.out.iterdir()) == 250 * jobs
        return jobs / cost.seconds

    def beside_curl(self, table: Table, jobs: int, rounds: int) -> float:
        urls = self.urls(jobs)
        config = self.write("curl.conf", (f'url = "{url}"' for url in lines_of(urls)))
        rates = medians(
            {
                "ours": lambda: self.rate(urls, jobs, "-c", SLOTS, rounds=1),
                "files": lambda: self.curl(config, jobs, "--remote-name-all"),
                "stream": lambda: self.curl(config, jobs),
            },
            rounds,
        )
        case = f"{jobs:,} GETs"
        table.row(case, rates["ours"], "curl, a file per URL", rates["files"], "jobs/s", 3)
        table.row(case, rates["ours"], "curl, one stream", rates["stream"], "jobs/s", 1)
        return rates["ours"]

    def shapes(self, table: Table, plain: float) -> None:
        """Other kinds of batch, each beside the plain one."""

        def row(case: str, rate: float, target: float | None = None) -> None:
            table.row(case, rate, "our plain GETs", plain, "jobs/s", target)

        urls = self.urls(LARGE)
        post = ("--body", '{"amount": 5}')
        row("unkeyed POSTs", self.rate(urls, LARGE, *post), 0.33)
        row("keyed POSTs", self.rate(urls, LARGE, *post, "--idempotency-header", "Idempotency-Key"))
        row("with --log", self.rate(urls, LARGE, "--log", "log.jsonl"))
        row("with --expect", self.rate(urls, LARGE, "--expect", "/data"))
        row("with --save", self.rate(urls, LARGE, "--save", "bodies"))
        people = (f"{job},Zoë {job},Graz" for job in range(LARGE))
        rows = self.write("rows.csv", itertools.chain(["id,name,city"], people))
        template = f"{self.url}/users/{{id}}?name={{name}}"
        row("a CSV template", self.rate(rows, LARGE, "--url", template, "--id", "id"))

    def large_bodies(self, table: Table, files: Path) -> None:
        (files / "large.json").write_text(json.dumps(["x" * 96] * 10_000))
        jobs = 500
        urls = self.urls(jobs, "/files/large.json?")
        table.limit("1 MB bodies", self.rate(urls, jobs), "MB/s")
        table.limit("1 MB bodies, with --save", self.rate(urls, jobs, "--save", "bodies"), "MB/s")

    def other_transports(self, table: Table, plain: float, secure: str) -> None:
        urls = self.write("tls.txt", (f"{secure}/items/{job}" for job in range(LARGE)))
        config = self.write("curl.conf", (f'url = "{url}"' for url in lines_of(urls)))
        trust = ("--cacert", str(self.home / "cert.pem"))
        rates = medians(
            {
                "ours": lambda: self.rate(urls, LARGE, *trust, rounds=1),
                "curl": lambda: self.curl(config, LARGE, *trust),
            },
            rounds=3,
        )
        table.row("TLS and HTTP/2", rates["ours"], "curl, one stream", rates["curl"], "jobs/s")
        # With nginx as the proxy, each name is a host with its own connection and needs no lookup.
        hosts = self.write("hosts.txt", (f"http://host{job}.test/" for job in range(LARGE)))
        command: list[str | Path] = ["env", f"HTTP_PROXY={self.url}", DOGGEDLY, "batch", hosts]
        cost = measure([*command, "-o", "results.jsonl"], self.clean())
        table.row("100,000 hosts", LARGE / cost.seconds, "our plain GETs", plain, "jobs/s")
        table.limit("100,000 hosts, memory", cost.megabytes, "MB", 100)

    def slow_server(self, table: Table) -> None:
        jobs, slots, latency = 20_000, 1000, 0.2
        with flaky({"latency": latency, "log": False}) as url:
            urls = self.write("slow.txt", (f"{url}/job/{job}" for job in range(jobs)))
            rate = self.rate(urls, jobs, "-c", str(slots), rounds=1)
        table.row("1,000 in flight, 200 ms each", rate, "the ideal", slots / latency, "jobs/s")

    def million_waiting(self, table: Table) -> None:
        """A conflict says nothing about the host's health, so every job gets its first try."""
        patient = ["--statuses", "409", "--kind", "conflict.wait=1h"]
        command: list[str | Path] = [DOGGEDLY, "batch", self.urls(HUGE, "/busy/"), *patient]
        command += ["-o", "results.jsonl"]
        run = subprocess.Popen(command, cwd=self.clean(), env=DIRECT, stderr=subprocess.PIPE)
        assert run.stderr is not None
        all_waited = any(f"{HUGE:,} waiting".encode() in line for line in run.stderr)
        run.kill()
        _, ended, usage = os.wait4(run.pid, 0)
        run.returncode = os.waitstatus_to_exitcode(ended)
        assert all_waited
        table.limit("a million waiting, memory", usage.ru_maxrss / 1000, "MB", 100)

    def million(self, table: Table, plain: float) -> None:
        state = "results.jsonl.state"
        urls = self.urls(HUGE)
        self.clean()
        most = self.batch(urls, "--limit", str(HUGE - 1000))
        table.limit("a million jobs, time", most.seconds * plain / LARGE, "x 100,000", 12)
        table.limit("a million jobs, memory", most.megabytes, "MB", 100)
        table.limit("resuming for the last 1,000", self.batch(urls).seconds, "s")
        assert count_lines(self.out / "results.jsonl") == HUGE
        for form in ("jsonl", "csv"):
            export = measure([DOGGEDLY, "export", "--state", state, "--format", form], self.out)
            assert count_lines(self.out / "stdout") == HUGE + (form == "csv")
            table.limit(f"export of a million, {form}", export.seconds, "s")
        self.clean()
        failing = self.batch(self.urls(HUGE, "/missing/"), status=1)
        table.limit("a million 404s, memory", failing.megabytes, "MB", 100)
        listing = measure([DOGGEDLY, "failed", "list", "--state", state], self.out)
        assert count_lines(self.out / "stdout") == HUGE
        table.limit("failed list of a million", listing.seconds, "s")


def tls_listener(home: Path, port: int) -> str:
    """Makes a certificate for 127.0.0.1, and gives the lines with which nginx serves it."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    command += " -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=home, check=True, capture_output=True)
    return f"""listen 127.0.0.1:{port} ssl http2; ssl_protocols TLSv1.3;
        ssl_certificate {home}/cert.pem; ssl_certificate_key {home}/key.pem;"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        home, port = Path(name), free_port()
        with nginx(tls_listener(home, port) + REFUSALS) as (url, files):
            bench, table = Bench(home, url), Table("A durable batch, 64 in flight")
            bench.beside_curl(table, 1000, rounds=21)
            plain = bench.beside_curl(table, LARGE, rounds=5)
            bench.shapes(table, plain)
            bench.other_transports(table, plain, f"https://127.0.0.1:{port}")
            bench.slow_server(table)
            bench.large_bodies(table, files)
            bench.million(table, plain)
            bench.million_waiting(table)


if __name__ == "__main__":
    main()
