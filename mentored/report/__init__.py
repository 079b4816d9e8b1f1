"""Self-contained HTML reports: one frame, one style sheet, inline SVG and MathML.

A report is a template beside the code that fills it:

    {% extends "page.html" %}
    {% from "parts.html" import badge, plot, table %}
    {% block body %}{{ table(rows) }} {{ plot(figure, "what it shows") }}{% endblock %}

`page.render(__package__, "that.html", title=..., rows=Table(...), figure=...)` gives the page.
Everything is escaped. `plots` loads matplotlib, so import it only when drawing.
"""
