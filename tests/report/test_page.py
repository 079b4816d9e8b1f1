import re
from xml.etree import ElementTree

import pytest

from mentored.report.page import Table, prose, render
from mentored.report.plots import chart, image, inline_svg, literal

HOSTILE = "<script>alert(1)</script> $x_$ {{ 7 * 7 }} \ud800"


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "some_report"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "it.html").write_text(
        '{% extends "page.html" %}{% from "parts.html" import badge, plot, table %}'
        "{% block body %}{{ badge(text) }}{{ table(rows) }}{{ plot(figure, text) }}{% endblock %}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return folder.name


def line(label):
    figure, axes = chart(literal(label))
    axes.plot([0, 1], [0, 1])
    return figure


def test_users_text_stays_text_and_the_page_needs_no_network(package):
    rows = Table([HOSTILE], [[HOSTILE]])
    page = render(package, "it.html", HOSTILE, text=HOSTILE, rows=rows, figure=line(HOSTILE))
    assert "<script" not in page
    assert page.count("&lt;script&gt;alert(1)&lt;/script&gt; $x_$ {{ 7 * 7 }} \\ud800") == 6
    assert not re.search(r'(src|href)="(?!#|data:)', page)


def test_prose_typesets_formulas_and_escapes_the_rest():
    text = prose(r"<b> $\frac{a}{b} < 1$ and `x<y`")
    assert text.startswith("&lt;b&gt;")
    assert "<code>x&lt;y</code>" in text
    assert ElementTree.fromstring(f"<p>{text}</p>").find(".//{*}mfrac") is not None


def test_two_figures_share_no_id_and_every_reference_resolves():
    first, second = (inline_svg(line(label)) for label in "ab")
    ids = [set(re.findall(r' id="([^"]+)"', svg)) for svg in (first, second)]
    assert not ids[0] & ids[1]
    assert set(re.findall(r'(?:href="#|url\(#)([^")]+)', first)) <= ids[0]


def test_images_are_reproducible():
    assert image(line("a")) == image(line("a"))
    assert image(line("a"), "png").startswith(b"\x89PNG")
