"""Build the manual into build/site, with the Chinese pages under zh/. Any warning is a failure.

The pages are written to be read in the repository, and Zensical builds one language from one folder. So each
language is first copied into a folder of its own, with its links rewritten.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pages
import tomli_w
from pages import ROOT, read

TOOLS, WORK, SITE = ROOT / "tools", ROOT / "build/manual", ROOT / "build/site"
FOLDERS = {"en": "", "zh": "zh/"}


def stage(language: str) -> Path:
    """Write one language's sources, and return its settings file."""
    folder = WORK / language / "docs"
    folder.mkdir(parents=True)
    names = {page: "index.md" if page.name == "README.md" else page.name for page in pages.english(ROOT)}
    by_language = {"en": names, "zh": {pages.twin(page): name for page, name in names.items()}}

    def place(target: Path) -> str:
        for other, known in by_language.items():
            if target in known and other == language:
                return known[target]
            if target in known:
                return "../" * (language != "en") + FOLDERS[other] + known[target].replace(".md", ".html")
        if not target.is_file():
            sys.exit(f"a page links to {target}, which is not a file")
        name = str(target.relative_to(ROOT)).replace("/", "-")
        if target.suffix in (".png", ".svg"):
            shutil.copy(target, folder / name)
            return name
        # The site stands alone, so a file of the repository becomes a page.
        listing = f"# {target.relative_to(ROOT)}\n\n{pages.fenced(target, read(target))}\n"
        (folder / f"{name}.md").write_text(f"---\nsearch:\n  exclude: true\n---\n{listing}", encoding="utf-8")
        return f"{name}.md"

    nav = []
    for page, name in by_language[language].items():
        text = pages.relink(pages.STAMP.sub("", read(page)), lambda path, at=page.parent: place((at / path).resolve()))
        # GitHub wants a bar within a table's code escaped, and here the backslash would show.
        text = re.sub(r"^\|.*", lambda row: row[0].replace("\\|", "|"), text, flags=re.MULTILINE)
        (folder / name).write_text(text, encoding="utf-8")
        nav.append({text.splitlines()[0].removeprefix("# "): name})

    settings = tomllib.loads(read(TOOLS / "site.toml"))
    settings["project"]["nav"] = nav
    settings["project"]["theme"]["language"] = language
    settings["project"]["extra"]["root"] = "../" * (language != "en")
    handler = settings["project"]["plugins"]["mkdocstrings"]["handlers"]["python"]
    handler["paths"] = [str(ROOT / "src")]
    handler["options"]["extensions"] = [str(TOOLS / "operator_docs.py")]
    shutil.copytree(TOOLS / "theme", folder.with_name("theme"))
    (file := folder.with_name("zensical.toml")).write_text(tomli_w.dumps(settings), encoding="utf-8")
    return file


def main() -> None:
    for folder in (WORK, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    for language, folder in FOLDERS.items():
        command = [sys.executable, "-m", "zensical", "build", "--strict", "--config-file", stage(language)]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"the {language} site did not build; its sources are copies, so mend the pages in docs/")
        shutil.move(WORK / language / "site", SITE / folder)
    print(f"To read it: python -m http.server --bind 127.0.0.1 --directory {SITE}")


if __name__ == "__main__":
    main()
