import pytest
from random_programs import check


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 48))]
)
def test_values_gradients_dtypes_and_effects_are_plain_jaxs(seed):
    check(seed)
