import pytest

import oracle
from kernel_checks import LAYOUTS_AND_DTYPES, check_given_scale, check_own_scale, sample


@pytest.mark.parametrize(("layout", "dtype"), LAYOUTS_AND_DTYPES, ids=str)
def test_any_shape_and_stride(device, layout, dtype):
    x = sample(layout, dtype, device)
    check_given_scale(x, oracle.E4M3, 3.3)
    check_own_scale(x, oracle.E5M2)
