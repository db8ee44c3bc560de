"""Keep the manual's examples equal to their sources, and its Chinese pages level with the English ones.

    python tools/manual.py check           # `make docs` runs this
    python tools/manual.py sync            # fill in every example, and give the twins the English pages' code
    python tools/manual.py stamp TWIN...   # record that these twins are up to date

A page takes an example by naming it in a comment, above a fenced block that `sync` fills:

    <!-- example: oarlock.fleet.Run -->          the `Examples:` of a docstring
    <!-- example: examples/clicks.py#loop -->    the lines between `# region loop` and `# endregion`
    <!-- example: examples/tour.py -->           a whole file, less its docstring

The filled text is committed so that pages read well in the repository. A twin has as many fenced blocks as its
English page, and they may be left empty for `sync`. A new page goes in the README's table, which orders the site.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import pages
from pages import BLOCK, STAMP, read

_COMMAND = "python tools/manual.py"


class Fault(Exception):
    pass


def filled(root: Path, text: str) -> str:
    def fill(block):
        if block["name"]:
            return f"<!-- example: {block['name']} -->\n{pages.example(root, block['name'])}"
        if block["language"] in ("python", "py", "pycon"):
            raise Fault(f"Python needs a source that tests run; see `{_COMMAND} --help`: {block['code'][:40]!r}")
        return block[0]

    if text.count("<!-- example") != sum(bool(block["name"]) for block in BLOCK.finditer(text)):
        raise Fault("each `<!-- example: NAME -->` needs a fenced block on the next line")
    return BLOCK.sub(fill, text)


def with_code_of(english: str, translation: str) -> str:
    blocks = [block[0] for block in BLOCK.finditer(english)]
    if (count := len(BLOCK.findall(translation))) != len(blocks):
        raise Fault(f"it has {count} fenced blocks, and its English page has {len(blocks)}")
    return BLOCK.sub(lambda _: blocks.pop(0), translation)


def faults(root: Path, *, sync: bool = False) -> Iterator[tuple[Path, str]]:
    """What is wrong. With `sync`, code that differs from its source is rewritten instead."""

    def settle(path: Path, wanted: str) -> None:
        if wanted != read(path):
            if not sync:
                raise Fault(f"its code differs from the source. Edit the source, and run `{_COMMAND} sync`")
            path.write_text(wanted, encoding="utf-8")

    listed = pages.english(root)
    for stray in sorted({*root.glob("docs/*.md")} - {*listed, *map(pages.twin, listed)}):
        yield stray, "it is neither in the README's table of pages nor the twin of a page that is"
    for page in listed:
        at, twin = page, pages.twin(page)
        try:
            if not page.exists():
                raise Fault("the README lists it, but there is no such file")
            settle(page, filled(root, read(page)))
            if not twin.exists():
                raise Fault(f"it has no twin; translate it into {twin.name}")
            at = twin
            settle(twin, with_code_of(read(page), read(twin)))
            if not (stamped := STAMP.match(read(twin))) or stamped[1] != pages.digest(read(page)):
                again = f"{_COMMAND} stamp {twin.relative_to(root)}"
                raise Fault(f"{page.name} has changed since it was translated. Update it, and run `{again}`")
        except (Fault, pages.MissingExample) as fault:
            yield at, str(fault)


def stamp(twin: Path) -> None:
    page = twin.with_name(twin.name.replace(".zh.md", ".md"))
    if page == twin or not page.exists() or not twin.exists():
        raise Fault(f"{twin} is not the twin of a page")
    text = STAMP.sub("", with_code_of(read(page), read(twin)))
    twin.write_text(f"<!-- translated from: {pages.digest(read(page))} -->\n{text}", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["check", "sync", "stamp"])
    parser.add_argument("twins", nargs="*", type=Path, metavar="TWIN")
    args = parser.parse_args()
    if bool(args.twins) != (args.action == "stamp"):
        parser.error("stamp takes the twins that you have updated, and the other actions take nothing")
    found = [] if args.twins else list(faults(pages.ROOT, sync=args.action == "sync"))
    for twin in args.twins:
        try:
            stamp(twin)
        except Fault as fault:
            found.append((twin.absolute(), str(fault)))
    for path, message in found:
        print(f"{path}: {message}", file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
