"""Generated programs do what they do eagerly, while their state changes between calls.

For a long run, give the number of programs and, if wanted, the first seed:

    MAGNETO_FUZZ_PROGRAMS=20000 MAGNETO_FUZZ_SEED=1000000 pytest tests/differential -k long -s
"""

import os

import pytest
from fuzz_grammar import generate
from fuzz_runner import check_seeds

PROGRAMS = int(os.environ.get("MAGNETO_FUZZ_PROGRAMS", "2000"))
FIRST_SEED = int(os.environ.get("MAGNETO_FUZZ_SEED", "1000"))


def assert_compiled(total):
    """Agreement would prove nothing if the calls had run natively, or had all been recorded."""
    assert total.replays > total.calls / 2
    assert total.graph_runs > total.calls / 2
    assert total.graph_breaks > 0
    assert total.native_calls < total.calls / 100


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_programs_agree_with_eager(first):
    assert_compiled(check_seeds(range(first, first + 40)))


def test_programs_agree_with_eager_through_aot_autograd():
    assert_compiled(check_seeds(range(120, 144), "aot_eager"))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "share"), [("eager", 1), ("aot_eager", 0.1)])
def test_long_run(backend, share):
    seeds = range(FIRST_SEED, FIRST_SEED + max(int(PROGRAMS * share), 10))
    total = check_seeds(seeds, backend)
    print(f"{len(seeds)} programs on {backend}: {total}")
    assert_compiled(total)


def test_a_seed_gives_one_case():
    assert generate(7) == generate(7) != generate(8)
