import pytest

from averager.storage.remote import transport
from tests.servers import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "RETRY_DELAY_SECONDS", (0, 0, 0))
    with serving(tmp_path) as server:
        yield server
