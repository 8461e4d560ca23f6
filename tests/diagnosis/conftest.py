import pytest

from tfhooks.job.training import forget_trainings


@pytest.fixture
def scratch(tmp_path, monkeypatch, log):
    """A folder of the test's own. A rule that raised would find nothing, so that fails the test."""
    monkeypatch.chdir(tmp_path)
    yield
    forget_trainings()
    assert [line for line in log if "switched off" in line or "failed with" in line] == []
