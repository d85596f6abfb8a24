"""Runs the docstring examples of an installed statefx: the core's, and those of the named adapters."""

import doctest
import importlib
import importlib.resources
import sys

import statefx

assert "site-packages" in statefx.__file__, statefx.__file__
assert (importlib.resources.files(statefx) / "py.typed").is_file()
runner = doctest.DocTestRunner()
for module in (statefx, *(importlib.import_module(f"statefx.{name}") for name in ("testing", *sys.argv[1:]))):
    for name in module.__all__:
        for test in doctest.DocTestFinder(recurse=False).find(getattr(module, name), name, globs={}):
            runner.run(test)
print(f"{sys.argv[1:] or 'core'}: {runner.tries} examples, {runner.failures} wrong")
sys.exit(bool(runner.failures or not runner.tries))
