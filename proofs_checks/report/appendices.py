"""What the page carries so that its links work offline: the written proofs, and the code."""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterable
from importlib.resources import files

from markdown_it import MarkdownIt
from markupsafe import Markup

from mentored.proofs_checks.claim import Claim
from mentored.proofs_checks.report.results import check_of, location


def written_proofs(ids: Collection[str]) -> tuple[Markup, set[str]]:
    """The manual's page of mathematics as HTML, and which of `ids` have an anchor in it."""
    text = files(__package__).joinpath("mathematics.md").read_text(encoding="utf-8")
    text = text[text.index("\n## ") :].replace("\n#", "\n##")
    text = re.sub(r"```.*?```|!\[[^\]]*\]\([^)]*\)", "", text, flags=re.S)
    text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", text)  # links to the manual's other pages
    html = MarkdownIt().enable("table").render(text)
    html = re.sub(r"<table>.*?</table>", r'<div class="scroll">\g<0></div>', html, flags=re.S)
    anchored: set[str] = set()

    def linked(match: re.Match[str]) -> str:
        name = match[1]
        if name not in ids:
            return match[0]
        anchor = "" if name in anchored else f' id="written-{name}"'
        anchored.add(name)
        return f'<a{anchor} href="#{name}">{match[0]}</a>'

    return Markup(re.sub(r"<code>([\w.]+)</code>", linked, html)), anchored


def sources(claims: Iterable[Claim]) -> dict[str, str]:
    """The text of each check, tie and function under test, by its location."""
    functions: list[Callable[..., object]] = []
    for claim in claims:
        functions += [check_of(claim), *claim.code, *([claim.proof.tie] if claim.proof else [])]
    return {location(function): _source(function) for function in dict.fromkeys(functions)}


def _source(function: Callable[..., object]) -> str:
    """Without its decorators, which hold the statement that the page shows already."""
    text = textwrap.dedent(inspect.getsource(function))
    return re.sub(r"\A.*?^(?=def |class )", "", text, flags=re.S | re.M)
