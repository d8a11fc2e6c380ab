"""The float64 script, with a leader that prints each step."""

import runpy

from tests.support.journal import Journal

write = Journal.write


def write_and_print(journal, kind, **fields):
    if kind == "step" and fields["rank"] == 0:
        print(f"leader at step {fields['step']}", flush=True)
    write(journal, kind, **fields)


Journal.write = write_and_print
runpy.run_module("tests.support.train", run_name="__main__")
