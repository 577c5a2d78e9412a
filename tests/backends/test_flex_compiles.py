"""How often flex compiles its Triton kernels."""

import pytest

from tests.backends import flex_cases

pytestmark = [pytest.mark.slow, pytest.mark.cuda]

CASES = [
    flex_cases.new_lengths_and_boundaries,
    flex_cases.new_trees,
    flex_cases.closures_and_decoding_steps,
    flex_cases.twelve_variants,
    flex_cases.inside_a_compiled_function,
]


@pytest.fixture(scope="module")
def outcomes():
    return flex_cases.run({case.__name__: (case,) for case in CASES})


def test_lengths_batches_windows_and_boundaries_share_four_kernels(outcomes):
    """The first shape's, and for later ones: a batch of one, larger batches, and whole tiles."""
    assert sum(outcomes["new_lengths_and_boundaries"][0]) <= 4


def test_new_prefix_trees_compile_nothing(outcomes):
    assert outcomes["new_trees"] == [[1, 0, 0, 0]]


def test_a_closures_number_compiles_twice_and_an_offset_never(outcomes):
    assert outcomes["closures_and_decoding_steps"] == [[1, 1, 0, 0]]


def test_the_twelfth_variant_is_still_compiled(outcomes):
    assert outcomes["twelve_variants"] == [[1] * 12]


def test_inside_a_compiled_function(outcomes):
    assert outcomes["inside_a_compiled_function"] == ["flex"]
