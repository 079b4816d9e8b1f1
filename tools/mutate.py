"""Mutation testing of the oracle: `python -m tools.mutate`, with mutmut 3.10 installed.

mutmut makes the mutants. Its own runner starts pytest once for each, which takes hours here, so
this one records every test case once, swaps a mutant's code into the live function, and replays
the cases that reach it. A mutant that outlasts `--seconds` of cases counts as a survivor.
"""

import argparse
import cProfile
import gc
import inspect
import os
import resource
import signal
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from difflib import ndiff
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from random import Random

import pytest

MODULES = """breakpoints carving curve divergences generators inputs numbers positions
roots rules sample sequences solution boosting duals total_variation verification"""
TESTS = "boosting curve divergences duals inputs rules verification"


@dataclass(eq=False)
class Case:
    run: object
    seconds: float
    rank: float  # narrow and quick cases go first, and a property's examples take turns


class Recorder:
    """A pytest plugin that notes which cases reach each function."""

    def __init__(self):
        self.reaching = defaultdict(list)
        self.turns = Counter()

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if hasattr(item.obj, "hypothesis"):
                item.obj.hypothesis.inner_test = self.recorded(item.obj.hypothesis.inner_test)
            else:
                item.obj = self.recorded(item.obj)

    def recorded(self, test):
        @wraps(test)
        def run(*args, **kwargs):
            start = time.process_time()
            with cProfile.Profile() as profile:
                test(*args, **kwargs)
            self.turns[test] += 1
            replay = partial(replayed, test, args, kwargs)
            seconds, entries = time.process_time() - start, profile.getstats()
            breadth = sum("/mentored/" in getattr(e.code, "co_filename", "") for e in entries)
            case = Case(replay, seconds, self.turns[test] * breadth + 500 * seconds)
            for entry in entries:
                self.reaching[entry.code].append(case)

        return run


def replayed(test, args, kwargs):
    with pytest.MonkeyPatch.context() as patch:
        test(*args, **({**kwargs, "monkeypatch": patch} if "monkeypatch" in kwargs else kwargs))


def passes(case):
    signal.setitimer(signal.ITIMER_PROF, 0.2 + 3 * case.seconds)
    try:
        case.run()
        signal.setitimer(signal.ITIMER_PROF, 0)
    except BaseException:  # pytest's failures and the timer's interrupt are not Exceptions
        signal.setitimer(signal.ITIMER_PROF, 0)
        return False
    return True


def mutants(name):
    """(live function, mutation) for each of mutmut's mutants of a module."""
    import libcst
    from mutmut.mutation.file_mutation import create_mutations

    module = import_module(f"mentored.reference.{name}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.mkdir("src")  # mutmut insists on finding a project
        tree, mutations, *_ = create_mutations(name, inspect.getsource(module))
    owners = dict.fromkeys(tree.body, module)
    for node in tree.body:
        if isinstance(node, libcst.ClassDef):
            owners |= dict.fromkeys(node.body.body, getattr(module, node.name.value))
    for mutation in mutations:
        node = mutation.contained_by_top_level_function
        if isinstance(node, libcst.FunctionDef):
            yield getattr(owners[node], node.name.value), mutation


def written_out(mutation):
    """The mutated function's source, and the lines that changed."""
    import libcst
    from mutmut.mutation.file_mutation import deep_replace

    node = mutation.contained_by_top_level_function
    mutated = deep_replace(node, mutation.original_node, mutation.mutated_node)
    before, after = (
        libcst.Module([version.with_changes(decorators=[])]).code for version in (node, mutated)
    )
    lines = ndiff(before.splitlines(), after.splitlines())
    return after, (" ".join(line.split()) for line in lines if line[0] in "+-")


@contextmanager
def swapped(function, source):
    made = {}
    exec(source, function.__globals__, made)
    with pytest.MonkeyPatch.context() as patch:
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            patch.setattr(function, part, getattr(made[function.__name__], part))
        yield


def killed(function, source, cases, seconds):
    deadline = time.process_time() + seconds
    with swapped(function, source):
        in_time = (case for case in cases if time.process_time() < deadline)
        killer = next((case for case in in_time if not passes(case)), None)
    if killer is None:
        return False
    cases.remove(killer)
    if not passes(killer):  # an earlier mutant spoilt something that this case shares
        return killed(function, source, cases, seconds)
    cases.insert(0, killer)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES.split())
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--sample", type=int, help="try only this many mutants")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))  # some mutants build endless numbers
    recorder = Recorder()
    files = [
        str(Path(__file__).parents[1] / "tests" / "reference" / f"test_{name}.py")
        for name in TESTS.split()
    ]
    if pytest.main(["-q", "-x", "--assert=plain", *files], plugins=[recorder]):
        raise SystemExit("the tests must pass before they are mutated")
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    for cases in recorder.reaching.values():
        cases.sort(key=lambda case: case.rank)
    everything = [mutant for name in options.modules for mutant in mutants(name)]
    Random(0).shuffle(everything)  # so that a run cut short is a fair sample
    gc.disable()  # a collection in the middle of a case could pass for an endless loop
    gc.freeze()
    dead = 0
    for tried, (function, mutation) in enumerate(everything[: options.sample], 1):
        source, changes = written_out(mutation)
        if killed(function, source, recorder.reaching[function.__code__], options.seconds):
            dead += 1
        else:
            print(f"survived in {function.__qualname__}:", *changes)
        if tried % 100 == 0 or tried in (options.sample, len(everything)):
            print(f"{dead} killed of {tried} tried, out of {len(everything)}", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
