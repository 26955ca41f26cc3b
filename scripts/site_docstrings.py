"""A Griffe extension for the site. Docstrings end in a bare doctest, which Markdown would take for a quotation."""

import re

import griffe

_DOCTEST = re.compile(r"^>>> .*", re.MULTILINE | re.DOTALL)


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
