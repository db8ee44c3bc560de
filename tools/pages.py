"""The manual's pages, and the examples that they take by name."""

import ast
import hashlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# A fenced block, and the comment before it that names its source.
BLOCK = re.compile(
    r"^(?:<!-- example: (?P<name>\S+) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
STAMP = re.compile(r"\A<!-- translated from: (\w*) -->\n")
_LINK = re.compile(r"^```.*?^```$|`[^`\n]*`|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)\s]*)?\)", re.MULTILINE | re.DOTALL)
_MARK = re.compile(r" *# (region \w+|endregion)")
_LANGUAGES = {".py": "python", ".toml": "toml"}


class MissingExample(Exception):
    pass


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def twin(page: Path) -> Path:
    return page.with_suffix(".zh.md")


def english(root: Path) -> list[Path]:
    """The README, and the pages in its table of pages, in that order."""
    listed = re.findall(r"^\| \[[^]]+\]\(([^)#:]+\.md)\)", read(root / "README.md"), re.MULTILINE)
    return [root / name for name in ["README.md", *listed]]


def digest(text: str) -> str:
    """Of the prose alone, since code is not translated."""
    return hashlib.sha256(" ".join(BLOCK.sub("```", text).split()).encode()).hexdigest()[:16]


def relink(text: str, change) -> str:
    """Replace the path of each relative link by `change(path)`."""

    def replace(link):
        return link[0] if link["path"] is None else f"]({change(link['path'])}{link['anchor'] or ''})"

    return _LINK.sub(replace, text)


def fenced(path: Path, code: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", code))]) + "`"
    return f"{fence}{_LANGUAGES.get(path.suffix, 'text')}\n{code}\n{fence}"


def example(root: Path, name: str) -> str:
    """The fenced block for `oarlock.NAME`, `examples/FILE` or `examples/FILE#REGION`."""
    if name.startswith("oarlock."):
        return f"```pycon\n{_from_docstring(name)}\n```"
    file, _, region = name.partition("#")
    if not file.startswith("examples/") or not (path := root / file).is_file():
        raise MissingExample(f"{name} is neither a public name nor a file in examples/")
    text = read(path)
    if region:
        # A region may come in several parts.
        parts = re.findall(rf"^ *# region {re.escape(region)}\n(.*?)^ *# endregion$", text, re.MULTILINE | re.DOTALL)
        if not parts:
            raise MissingExample(f"{file} has no lines between `# region {region}` and `# endregion`")
        lines = "\n\n".join(textwrap.dedent(part).strip("\n") for part in parts).splitlines()
    elif path.suffix == ".py" and ast.get_docstring(module := ast.parse(text)):
        lines = text.splitlines()[module.body[0].end_lineno :]
    else:
        lines = text.splitlines()
    return fenced(path, "\n".join(line for line in lines if not _MARK.fullmatch(line)).strip("\n"))


def _from_docstring(name: str) -> str:
    try:
        doc = inspect.getdoc(pkgutil.resolve_name(name)) or ""
    except (AttributeError, ImportError, ValueError) as error:
        raise MissingExample(f"cannot find {name}: {error}") from None
    _, found, code = doc.partition("Examples:\n")
    if not found:
        raise MissingExample(f"the docstring of {name} does not end with `Examples:`")
    return textwrap.dedent(code).strip("\n")
