"""What users' programs rest on: the names that the manual shows. No line of public.txt may go or change.

After adding to the API and the manual, run this file as a script to rewrite it.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import pydantic
import typer.main

import oarlock
from oarlock.cli import app
from oarlock.jobs.config import Job

PINNED = Path(__file__).with_name("public.txt")


def parameters(name, function):
    """A line for each parameter, so that a new one changes no other line."""
    yield f"{name}()"
    for place, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        kind = parameter.kind.description
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{default}): {kind}{f' {place}' * ('positional' in kind)}"


def keys(name, model):
    for key, field in model.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, pydantic.BaseModel):
            yield from keys(f"{name}.{key}", field.annotation)
        else:
            default = "" if field.is_required() else f" = {field.get_default(call_default_factory=True)!r}"
            yield f"{name}.{key}{default}"


def members(name, kind):
    if issubclass(kind, pydantic.BaseModel):
        yield from keys(name, kind)
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("oarlock")]
    if makers := [base.__init__ for base in ours if "__init__" in vars(base)]:
        yield from parameters(name, makers[0])
    yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
    for base in ours:  # Attributes of instances show only in the docstrings.
        for listed in re.findall(r"Attributes:\n((?: +.*\n?)+)", inspect.cleandoc(base.__doc__ or "")):
            yield from (f"{name}.{attribute}" for attribute in re.findall(r"^ {4}(\w+):", listed, re.MULTILINE))
    for member in {member for base in ours for member in vars(base) if not member.startswith("_")}:
        value = getattr(kind, member)
        yield from parameters(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]


def names(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        yield name
        if inspect.ismodule(value):
            yield from names(value)
        else:
            yield from members(name, value) if inspect.isclass(value) else parameters(name, value)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            for spelling in (*option.opts, *option.secondary_opts):
                yield f"oarlock {name} {spelling}"


def variables():
    source = Path(oarlock.__file__).parent.rglob("*.py")
    return (f"${name}" for path in source for name in re.findall(r"OARLOCK_\w+", path.read_text()))


def surface():
    return {*names(oarlock), *keys("job", Job), *flags(), *variables()}


def shown_in_the_manual(lines):
    """The lines all of whose names occur as code in a page or an example. A positional parameter needs no mention."""
    root = Path(__file__).parents[2]
    pages = [path.read_text() for path in (root / "README.md", *root.glob("docs/*.md")) if ".zh" not in path.name]
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL)]
    code += [path.read_text() for path in root.glob("examples/*.*")]
    words = set(re.findall(r"\w+", " ".join(code))) | {"job"}
    for line in lines:
        name = line.partition("(")[0] if "positional" in line else line.partition(" = ")[0].partition(")")[0]
        if words >= set(re.findall(r"\w+", name)):
            yield line


def test_the_pinned_names_signatures_flags_job_keys_and_variables_are_still_there():
    assert sorted(set(PINNED.read_text().splitlines()) - surface()) == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(shown_in_the_manual(surface()))))
