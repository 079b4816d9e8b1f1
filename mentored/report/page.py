"""Fill a template inside the shared frame."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

import mentored

_SPANS = re.compile(r"(\$\$.+?\$\$|\$.+?\$|`.+?`)", re.S)

# Browsers pad a slash, run "log" into its argument, and raise a prime twice.
_SPACING = (
    (r"<mo>&#x0002F;</mo>", '<mo lspace="0" rspace="0">/</mo>'),
    (r"<mi>(log|exp|tanh)</mi>", r'<mo lspace="0.15em" rspace="0.15em">\1</mo>'),
    (r"<msup>(<mi>[^<]*</mi>)<mi>&#x02032;</mi></msup>", r"<mrow>\1<mi>′</mi></mrow>"),
)


@dataclass(frozen=True)
class Table:
    """Text cells. The first `left` columns are flush left, the others flush right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1


def render(package: str, template: str, title: str, **context: object) -> str:
    """The page made from `template`, a file in `package`."""
    environment = Environment(
        loader=FunctionLoader(lambda name: _read("mentored.report", name)),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(prose=prose, svg=_svg)
    environment.globals.update(title=title, version=mentored.__version__)
    page = environment.from_string(_read(package, template)).render(context)
    # A lone surrogate in a user's text could not be written as UTF-8.
    return page.encode(errors="backslashreplace").decode()


def prose(text: str) -> Markup:
    """Our own text with $formulas$, $$displayed ones$$ and `code` typeset. Not for users' text."""
    return Markup("").join(
        _typeset(span) if index % 2 else span for index, span in enumerate(_SPANS.split(text))
    )


def _typeset(span: str) -> Markup:
    if span.startswith("`"):
        return Markup("<code>{}</code>").format(span.strip("`"))
    from latex2mathml.converter import convert  # an audit in a terminal must run without it

    display = "block" if span.startswith("$$") else "inline"
    mathml = convert(span.strip("$"), display=display)
    for pattern, replacement in _SPACING:
        mathml = re.sub(pattern, replacement, mathml)
    formula = Markup(mathml)
    return Markup('<span class="formula {}">{}</span>').format(display, formula)


def _svg(figure: object) -> Markup:
    from mentored.report.plots import Figure, inline_svg

    assert isinstance(figure, Figure)
    return Markup(inline_svg(figure))


def _read(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")
