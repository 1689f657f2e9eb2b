from importlib import metadata

import pytest


@pytest.fixture(scope="session")
def huawei_compiler():
    if not list(metadata.distributions(name="triton-ascend")):
        pytest.skip("needs triton-ascend")
