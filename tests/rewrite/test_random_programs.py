import pytest
from random_programs import check, check_sums


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 24))]
)
def test_values_gradients_dtypes_and_effects_are_plain_jaxs(seed):
    check(seed)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 16))]
)
def test_sums_keep_the_contract(seed):
    check_sums(seed)
