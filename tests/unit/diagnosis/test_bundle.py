import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdlaunch.diagnosis import bundle
from hvdlaunch.util.secrets import redact
from tests.support.logs import steps, traceback

SECRET = "s3cr3t" * 5


def unpacked(path):
    with tarfile.open(path) as tar:
        return {entry.name.split("/", 1)[1]: tar.extractfile(entry).read().decode() for entry in tar}


@pytest.mark.parametrize(
    "form",
    [
        "+ export HF_TOKEN={}",
        "export WANDB_API_KEY='{} and more'",
        '{{"apiKey": "{}", "lr": 3}}',
        "  db_password: {}",
        "python train.py --hub-token {} --lr 3",
        '["train.py", "--api-key", "{}"]',
        "https://me:{}@example.org/x",
        "https://example.org/x?a=1&token={}",
        "Authorization: Bearer {}",
        "logged in with hf_{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secrets_are_removed(form):
    assert SECRET not in redact(form.format(SECRET), {})


@pytest.mark.parametrize("text", ["KeyError: 'label'", "PATH=/usr/bin", "tokens/s: 4000", "max_tokens=4096"])
def test_the_rest_stays(text):
    assert redact(text, {"USE_AUTH": "1"}) == text


@given(st.lists(st.binary(max_size=30), max_size=8))
def test_a_short_log_is_kept_whole(blocks):
    ends = bundle.Ends()
    assert list(ends.passing(blocks)) == blocks
    assert ends.text() == b"".join(blocks).decode(errors="replace")


def test_a_bundle_has_both_ends_of_a_log_and_no_secret(cli):
    Path("job.log").write_text("first\n" + steps(200_000) + traceback(f"ValueError: refused {SECRET}"))
    done = cli("diagnose", "job.log", "--bundle", "help.tar.gz", env={"MY_TOKEN": SECRET})
    files = unpacked("help.tar.gz")
    assert done.returncode == 1
    assert "user-exception" in files["diagnosis.txt"]
    assert files["log-1.txt"].startswith("first\n") and files["log-1.txt"].endswith("refused REMOVED\n")
    assert len(files["log-1.txt"]) < 2 * bundle.KEPT_BYTES + 100
    assert SECRET not in "".join(files.values())


def test_a_bundle_never_replaces_the_log(cli):
    Path("job.log").write_text("text")
    assert cli("diagnose", "job.log", "--bundle", "job.log").returncode == 2
    assert Path("job.log").read_text() == "text"
