import pytest
from talkers import save_talker


@pytest.fixture
def make_talker(tmp_path):
    return lambda name, *args, **changes: save_talker(tmp_path / name, *args, **changes)


@pytest.fixture
def talker(make_talker):
    return make_talker("talker")


@pytest.fixture
def document(tmp_path):
    (path := tmp_path / "document.txt").write_text("The cat sat on the mat. A dog ran by.\n" * 8)
    return str(path)
