import pytest

from rig import gateway
from serving.support import User
from stacks.support import Team, cache_models


@pytest.fixture
def team(gpu_host):
    cache_models(gpu_host)
    gateway.add_image(gpu_host)
    return Team(User(gpu_host))
