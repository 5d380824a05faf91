"""Exports each architecture with a dynamic batch and length, and runs it on other shapes.

PYTHONPATH=tests python tests/suites/test_suite_export.py [--torch-export] [name ...]
"""

import argparse
import io
import logging
import sys
import time
import warnings

import pytest
import torch
from architectures import ARCHITECTURES, build
from torch.export import Dim

import magneto

SEQUENCES = ("input_ids", "attention_mask", "decoder_input_ids")
SHAPES = [(1, 0), (3, 3)]  # a batch, and how much longer the sequences are


def resized(inputs, batch, extra):
    found = {}
    for name, tensor in inputs.items():
        tensor = torch.cat([tensor] * batch)[-batch:]
        found[name] = torch.cat([tensor[:, :extra], tensor], 1) if name in SEQUENCES else tensor
    return found


def attempt(export, name, without_cache=False):
    """The seconds that the export took, and what went wrong."""
    model, make_inputs = build(name)
    model.config.use_cache = getattr(model.config, "use_cache", False) and not without_cache
    inputs = make_inputs()
    shapes = {
        key: dict.fromkeys((0, 1) if key in SEQUENCES else (0,), Dim.DYNAMIC) for key in inputs
    }
    start = time.perf_counter()
    try:
        program = export(model, (), inputs, dynamic_shapes=shapes)
        seconds = time.perf_counter() - start
        if export is magneto.export:
            torch.export.save(program, file := io.BytesIO())
            program = torch.export.load(io.BytesIO(file.getvalue()))
        for shape in SHAPES:
            given = resized(make_inputs(), *shape)
            got = next(iter(program.module()(**given).values()))
            torch.testing.assert_close(got, model(**given)[0], rtol=1e-4, atol=1e-4)
    except Exception as error:
        return time.perf_counter() - start, " ".join(f"{type(error).__name__}: {error}".split())
    return seconds, None


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("bert", "llama", "t5") else [pytest.mark.slow])
        for name in ARCHITECTURES
    ],
)
def test_an_architecture_exports(name):
    failure = attempt(magneto.export, name)[1]
    if name == "mamba":  # which loops over its sequence in Python
        assert "It needs input_ids.shape[1] to be 8" in failure
    else:
        assert failure is None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--torch-export", action="store_true", help="also with torch.export")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    ways = {"magneto": (magneto.export, False)}
    if args.torch_export:  # it refuses a model that returns a cache
        ways |= {
            "torch": (torch.export.export, False),
            "torch, no cache": (torch.export.export, True),
        }
    for export, without_cache in ways.values():
        attempt(export, "bert", without_cache)  # which imports what it needs
    seconds = {way: {} for way in ways}
    for name in args.names:
        for way, (export, without_cache) in ways.items():
            took, failure = attempt(export, name, without_cache)
            print(f"{name}, {way}: {took:.1f} s {(failure or '')[:400]}", flush=True)
            if not failure:
                seconds[way][name] = took
    for way, times in seconds.items():
        both = times.keys() & seconds["magneto"].keys()
        ours, theirs = (sum(each[name] for name in both) for each in (seconds["magneto"], times))
        print(
            f"{way}: {len(times)} of {len(args.names)}; {theirs:.0f} s for Magneto's {ours:.0f} s"
        )
    return any(times.keys() - seconds["magneto"].keys() for times in seconds.values())


if __name__ == "__main__":
    sys.exit(main())
