import pytest

from ingot.lower.policy import user


@pytest.fixture(autouse=True)
def no_rules_from_other_tests(monkeypatch):
    monkeypatch.setattr(user, "REGISTERED", {})
