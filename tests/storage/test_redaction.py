import random
import time

import pytest

from averager.redaction import redact_text, redact_url

URLS = [
    ("https://me:secret@host/a.pt?sig=secret", "https://host/a.pt"),
    ("https://me:se/cr?et@host/a.pt?sig=a@b", "https://host/a.pt"),
    ("https://me:se/c@ret@host/a.pt", "https://host/a.pt"),
    ("https://me:se'c\"r et@host/a.pt", "https://host/a.pt"),
    ("https://token@host/a.pt", "https://host/a.pt"),
    ("HTTPS://me:secret@[::1]:80/a.pt", "HTTPS://[::1]:80/a.pt"),
    ("https:/me:secret@host/a.pt?sig=secret", "https:/host/a.pt"),
    ("https://host/my run/a.pt?sig=secret", "https://host/my run/a.pt"),
    ("https://host/a.pt?type=attachment; filename=a.pt&sig=secret", "https://host/a.pt"),
    ("https://host/a.pt?name='a'&sig=secret", "https://host/a.pt"),
    ("https://host?sig=a@secret", "https://host"),
    ("zip://a.pt::sftp://me:secret@host/a.zip", "zip://a.pt::sftp://host/a.zip"),
]
UNCHANGED = ["https://host:8080/run@2/a.pt", "hf://model@main/a.pt", "run/a?.pt", "C:/me:x@y/a?.pt"]


@pytest.mark.parametrize("url, expected", URLS + [(path, path) for path in UNCHANGED])
def test_credentials_are_removed_from_url_and_text(url, expected):
    assert redact_url(url) == expected
    for template in (
        "{}",
        "Cannot read {}: HTTP 403.",
        "['{}', 'b.pt']",
        "--exclude={} and ({}).",
        "a\n{}\nb",
    ):
        assert redact_text(template.replace("{}", url)) == template.replace("{}", expected)


@pytest.mark.parametrize(
    "text", ["Is s3://bucket/run complete? Retry.", "http://host:80, then a@b", "s3://bucket: see run@2"]
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_text(text) == text


def test_random_passwords_and_queries_are_removed():
    generator = random.Random(0)
    for _ in range(2000):
        password, query = ("".join(generator.choices("ab!$&'()*+,;=:%/?#~", k=6)) for _ in range(2))
        url = f"https://me:XX{password}XX@host/a.pt?XX{query}XX"
        assert "XX" not in redact_url(url) + redact_text(f"Cannot read {url!r}, or {url}.")


@pytest.mark.parametrize(
    "text", ["a" * 200_000 + "://", "s3://bucket/a.pt, " * 2000, "s3://" + "a?" * 50_000], ids=len
)
def test_long_text_is_redacted_quickly(text):
    start = time.process_time()
    redact_text(text)
    assert time.process_time() - start < 2
