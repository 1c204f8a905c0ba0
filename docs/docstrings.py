"""Adapts the docstrings for the API page. mkdocs.yml names this file."""

import inspect
import re

import griffe

ROLE = re.compile(r":(?:attr|class|func|meth):`~?([\w.]+)`")


class Docstrings(griffe.Extension):
    def on_class_members(self, *, cls, **kwargs):
        """An algorithm gets its arguments from its ``settings_class`` at import, so the source does not show them."""
        if "settings_class" not in cls.members:
            return
        imported = griffe.dynamic_import(cls.path)
        cls.docstring.value = inspect.getdoc(imported)
        cls["__init__"].parameters = griffe.Parameters(
            *map(_parameter, inspect.signature(imported.__init__).parameters.values())
        )

    def on_object(self, *, obj, **kwargs):
        """Markdown has no Sphinx roles."""
        if obj.docstring:
            obj.docstring.value = ROLE.sub(r"`\1`", obj.docstring.value)


def _parameter(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=griffe.ParameterKind(parameter.kind.description), default=default)
