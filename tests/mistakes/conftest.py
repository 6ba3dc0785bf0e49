import pytest

import safeops
from support.mistakes import forget_other_tests


@pytest.fixture(autouse=True)
def _patched_as_on_a_gpu():
    forget_other_tests()
    with safeops.patch_transformers(), safeops.configure(timing="deferred"):
        yield
