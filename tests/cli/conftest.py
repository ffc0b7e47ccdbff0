import pytest

from support.cli import litelower


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """Work in a folder with digits.tflite, broken.tflite, digit.png (a seven) and labels.txt."""
    monkeypatch.chdir(tmp_path)
    assert litelower("demo", "--save", ".").exit_code == 0
    return tmp_path
