import pytest


@pytest.fixture
def default_store(store, monkeypatch):
    monkeypatch.setenv("FARM_STORE", store.url)
