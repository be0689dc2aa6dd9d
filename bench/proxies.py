"""A batch through 100 exits against the same batch through one."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness import DOGGEDLY, Table, curl, medians, nginx, seconds, wait_for_port

EXITS = 100
JOBS = 100_000


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def microsocks(ports: list[int]) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        for port in ports:
            command = [
                "microsocks",
                "-i",
                "127.0.0.1",
                "-p",
                str(port),
                "-u",
                "ali",
                "-P",
                "sesame",
            ]
            server = running.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            running.callback(server.kill)
        for port in ports:
            wait_for_port(port)
        yield


def compare(table: Table, case: str, origin: str, exits: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "urls.txt").write_text("".join(f"{origin}/{job}\n" for job in range(JOBS)))

        def speed(*command: str | Path) -> float:
            def run() -> None:
                subprocess.run(command, cwd=folder, check=True, capture_output=True)

            return JOBS / seconds(run)

        def batch(count: int) -> float:
            (folder / "exits.txt").write_text("\n".join(exits[:count]))
            return speed(DOGGEDLY, "batch", "urls.txt", "--proxies", "exits.txt", "--fresh")

        def one_stream() -> float:
            parallel = ["--parallel", "--parallel-max", "64", "--noproxy", ""]
            return speed(curl(), "-sf", *parallel, "-x", exits[0], f"{origin}/[1-{JOBS}]")

        contenders = {"many": lambda: batch(EXITS), "one": lambda: batch(1), "curl": one_stream}
        speeds = medians(contenders, rounds=3)
    table.row(case, speeds["many"], "doggedly, 1 exit", speeds["one"], "req/s", 0.8)
    table.row(case, speeds["many"], "curl, 1 exit, one stream", speeds["curl"], "req/s")


def main() -> None:
    table = Table(f"Proxies: {JOBS:,} GETs, 64 in flight")
    ports = free_ports(EXITS)
    # nginx answers a request meant for a proxy itself, so no slow proxy hides our own cost.
    with nginx("".join(f"listen 127.0.0.1:{port};" for port in ports)) as (origin, _):
        exits = [f"http://ali:sesame@127.0.0.1:{port}" for port in ports]
        compare(table, f"{EXITS} HTTP exits that answer at once", origin, exits)
    with nginx() as (origin, _), microsocks(ports := free_ports(EXITS)):
        exits = [f"socks5://ali:sesame@127.0.0.1:{port}" for port in ports]
        compare(table, f"{EXITS} SOCKS5 exits (microsocks)", origin, exits)


if __name__ == "__main__":
    main()
