"""Each way in which the manual can drift is caught."""

import manual
import pages
import pytest

SCRIPT = '"""Doc."""\n\nif True:\n    # region first\n    x = 1\n    # endregion\n'
PAGE = "# Page\n\nWords.\n\n<!-- example: examples/one.py#first -->\n```\n```\n\n```sh\nls\n```\n"


@pytest.fixture
def root(tmp_path):
    files = {
        "README.md": "# Name\n\n| [Page](docs/page.md) | What |\n",
        "README.zh.md": "# 名字\n",
        "docs/page.md": PAGE,
        "docs/page.zh.md": "# 页面\n\n```\n```\n\n```\n```\n",
        "examples/one.py": SCRIPT,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert len(list(manual.faults(tmp_path, sync=True))) == 2  # No twin has a stamp yet.
    for twin in tmp_path.rglob("*.zh.md"):
        manual.stamp(twin)
    assert list(manual.faults(tmp_path)) == []
    return tmp_path


def edit(path, old, new):
    path.write_text(pages.read(path).replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "old", "new", "blamed", "message"),
    [
        ("examples/one.py", "x = 1", "x = 2", "page.md", "differs from the source"),
        ("examples/one.py", "region first", "region second", "page.md", "no lines between"),
        ("docs/page.md", "one.py", "two.py", "page.md", "nor a file"),
        ("docs/page.md", "examples/one.py#first", "oarlock.Gone", "page.md", "cannot find"),
        ("docs/page.md", "examples/one.py#first", "oarlock.DataError", "page.md", "does not end with"),
        ("docs/page.md", "<!-- example: examples/one.py#first -->\n", "", "page.md", "needs a source"),
        ("docs/page.md", "-->\n", "-->\n\n", "page.md", "on the next line"),
        ("docs/page.md", "Words", "Other words", "page.zh.md", "has changed since"),
        ("docs/page.md", "ls\n", "pwd\n", "page.zh.md", "differs from the source"),
        ("docs/page.zh.md", "```sh\nls\n```\n", "", "page.zh.md", "it has 1 fenced"),
        ("README.md", "| [Page](docs/page.md) | What |", "", "page.md", "neither in the README"),
    ],
)
def test_drift_is_a_fault(root, file, old, new, blamed, message):
    edit(root / file, old, new)
    path, found = next(manual.faults(root))
    assert path.name == blamed and message in found


def test_a_page_needs_a_twin(root):
    (root / "docs/page.zh.md").unlink()
    assert list(manual.faults(root)) == [(root / "docs/page.md", "it has no twin; translate it into page.zh.md")]


def test_sync_carries_code_to_both_languages_and_only_a_stamp_accepts_new_prose(root):
    edit(root / "examples/one.py", "x = 1", "x = 2")
    assert list(manual.faults(root, sync=True)) == []
    assert all("```python\nx = 2\n```" in pages.read(path) for path in root.glob("docs/*.md"))
    edit(root / "docs/page.md", "Words", "Other words")
    assert len(list(manual.faults(root, sync=True))) == 1
    manual.stamp(root / "docs/page.zh.md")
    assert list(manual.faults(root)) == []
