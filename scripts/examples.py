#!/usr/bin/env python3
"""Runs the examples of README.md and docs/*.md: `scripts/services scripts/examples.py [PAGE...]`.

A page's blocks run in order in an empty directory, beside a doggedly-flaky server of their own.

    ```python                 runs; the blocks of a page share one namespace
    ```sh                     runs in bash, and stops at the first command that fails
    ```sh exit=1              must end with that status
    ```toml file=retry.toml   is saved under that name, whatever its language
    ```sh no-run              is only shown

A block inside an HTML comment runs too, which hides set-up and checks from the reader. In every
block, http(s)://*.example.com and *.example become the flaky server, and postgres:// and redis://
URLs become the test servers.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^ *```(\w+)([^\n]*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SECONDS_PER_PAGE = 600


@contextlib.contextmanager
def flaky_server() -> Iterator[str]:
    pipe = subprocess.PIPE
    with subprocess.Popen(["doggedly-flaky"], stdin=pipe, stdout=pipe, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def point_at_test_servers(code: str, flaky: str) -> str:
    code = re.sub(r"https?://([\w-]+\.)*example(\.com|\.org)?\b", flaky.rstrip("/"), code)
    code = re.sub(r"postgres(ql)?://[^\s\"']+", os.environ["DOGGEDLY_TEST_POSTGRES"], code)
    return re.sub(r"rediss?://[^\s\"']+", os.environ["DOGGEDLY_TEST_REDIS"], code)


def run_blocks(page: Path, flaky: str) -> None:
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, words, code = block.groups()
        options = dict(word.partition("=")[::2] for word in words.split())
        code = point_at_test_servers(textwrap.dedent(code), flaky)
        line = text.count("\n", 0, block.start(3))
        if "no-run" in options:
            continue
        if "file" in options:
            Path(options["file"]).write_text(code)
        elif language == "python":
            # The padding makes a traceback show the page's own line numbers.
            exec(compile("\n" * line + code, page, "exec"), namespace)
        elif language in ("sh", "bash"):
            status = subprocess.run(["bash", "-eo", "pipefail", "-c", code]).returncode
            if status != int(options.get("exit", 0)):
                sys.exit(f"{page}:{line}: the example ended with status {status}")


def passes(page: Path) -> bool:
    with tempfile.TemporaryDirectory() as directory, flaky_server() as flaky:
        run = subprocess.run(
            ["timeout", str(SECONDS_PER_PAGE), sys.executable, __file__, "--blocks", page, flaky],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    print(f"{page.name}: " + (f"FAILED\n{run.stdout}" if run.returncode else "ok"), flush=True)
    return run.returncode == 0


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--blocks"]:
        return run_blocks(Path(arguments[1]), arguments[2])
    pages = [Path(name).resolve() for name in arguments]
    pages = pages or [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    failures = sum(not passes(page) for page in pages)
    print(f"pages: {len(pages) - failures} passed, {failures} failed")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
