import pytest

import oracle
from kernel_checks import DTYPES, LAYOUTS, check_given_scale, check_own_scale, sample


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_shape_and_stride(device, layout, dtype):
    x = sample(layout, dtype, device)
    check_given_scale(x, oracle.E4M3, 3.3)
    check_own_scale(x, oracle.E5M2)
