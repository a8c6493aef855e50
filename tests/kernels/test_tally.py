import pytest

from kernel_checks import DTYPES, LAYOUTS, check_statistics, sample


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_statistics(device, layout, dtype):
    x = sample(layout, dtype, device)
    check_statistics(x)
    check_statistics(x.nan_to_num(1.0, 2.0, 3.0))
