"""mutmut's mutants of a module of the oracle, each as the source of one live function."""

import inspect
import os
import tempfile
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from importlib import import_module

import libcst
from mutmut.mutation.file_mutation import create_mutations, deep_replace


@dataclass
class Mutant:
    function: object
    original: str
    mutation: object
    number: int  # among the function's mutants

    @cached_property
    def key(self):
        """The same in every run, until the function changes."""
        return sha256(f"{self.number} {self.original}".encode()).hexdigest()[:16]

    @cached_property
    def source(self):
        found = self.mutation
        node = found.contained_by_top_level_function
        return _source(deep_replace(node, found.original_node, found.mutated_node))

    @cached_property
    def line(self):
        """The first line that differs, counted from the function's first."""
        decorators = len(self.mutation.contained_by_top_level_function.decorators)
        return decorators + self.original.count("\n", 0, _shared(self.original, self.source))

    def __str__(self):
        start = _shared(self.original, self.source)
        end = _shared(self.original[start:][::-1], self.source[start:][::-1])
        before, after = (text[start : len(text) - end] for text in (self.original, self.source))
        left = self.original[:start].rpartition("\n")[2]
        right = self.original[start + len(before) :].partition("\n")[0]
        module = self.function.__module__.rpartition(".")[2]
        change = " ".join(f"{left}⟦{before} → {after}⟧{right}".split())
        return f"{module}.{self.function.__qualname__}: {change}"


def mutants(name):
    module = import_module(f"mentored.reference.{name}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.mkdir("src")  # mutmut insists on finding a project
        tree, mutations, *_ = create_mutations(name, inspect.getsource(module))
    owners = dict.fromkeys(tree.body, module)
    for node in tree.body:
        if isinstance(node, libcst.ClassDef):
            owners |= dict.fromkeys(node.body.body, getattr(module, node.name.value))
    for node, owner in owners.items():
        if isinstance(node, libcst.FunctionDef):
            function, original = getattr(owner, node.name.value), _source(node)
            own = [m for m in mutations if m.contained_by_top_level_function is node]
            yield from (Mutant(function, original, m, number) for number, m in enumerate(own))


def _source(node):
    return libcst.Module([node.with_changes(decorators=[], leading_lines=[])]).code


def _shared(one, other):
    """The length of two texts' common start."""
    differences = (i for i, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(differences, min(len(one), len(other)))
