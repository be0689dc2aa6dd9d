import pickle
from datetime import timedelta
from decimal import Decimal
from http import HTTPStatus

import pytest

from doggedly import Policy

TOML = 'attempts = 5\nwait = "1m30s"\n\n[kind.throttled]\nattempts = 10\n'
EXPECTED = Policy(attempts=5, wait=90, kind={"throttled": {"attempts": 10}})


@pytest.mark.parametrize(
    "wait", [0.25, "250ms", "0.25", timedelta(milliseconds=250), Decimal("0.25")]
)
def test_a_duration_reads_the_same_in_every_form(wait):
    assert Policy(wait=wait) == Policy(wait=0.25) != Policy()


@pytest.mark.parametrize(
    "statuses", [(503,), {503}, range(503, 504), 503, [HTTPStatus(503)], "503"]
)
def test_statuses_read_the_same_in_every_form(statuses):
    assert Policy(statuses=statuses) == Policy(statuses=[503])


def test_keywords_override_a_policy_and_none_leaves_a_key_alone():
    base = Policy(attempts=5, wait=2)
    assert Policy(base, attempts=2, wait=None) == Policy(attempts=2, wait=2)
    assert repr(base) == "Policy(attempts=5, wait='2s')"


def test_a_policy_is_a_value():
    assert {pickle.loads(pickle.dumps(EXPECTED))} == {EXPECTED}
    with pytest.raises(AttributeError):
        EXPECTED.attempts = 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "retry.toml").write_text(TOML, encoding=encoding, newline=newline)
    assert Policy.load(tmp_path / "retry.toml") == EXPECTED


def test_a_bad_file_is_named_with_its_line(tmp_path):
    path = tmp_path / "retry.toml"
    with pytest.raises(FileNotFoundError, match=r"retry\.toml"):
        Policy.load(path)
    path.write_text("wait = 1\nmax_retries = 3\n")
    with pytest.raises(ValueError, match=r"retry\.toml: line 2: .*attempts=4"):
        Policy.load(str(path))
    path.write_text("#" * 2_000_000)
    with pytest.raises(ValueError, match="1 MiB"):
        Policy.load(path)
