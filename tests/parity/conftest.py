import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import OUTSIDE_SETTINGS
from tests.parity.twins import Job, lines

AT_ONCE = 6  # they mostly sleep, and this leaves room for the jobs that they queue


@pytest.fixture(scope="module")
def jobs(request, new_cluster, stack, tmp_path_factory):
    """`jobs(case, way)` is the job under hvdlaunch, and with `bare=True` its twin.

    All that the module's chosen tests need are run first, several at once.
    """
    started, root = {}, tmp_path_factory.mktemp("parity")
    with (
        pytest.MonkeyPatch.context() as patch,
        new_cluster("q") as cluster,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        for name in [name for name in os.environ if name.startswith(OUTSIDE_SETTINGS)]:
            patch.delenv(name)
        for item in request.session.items:
            if item.module is request.module and "jobs" in item.fixturenames:
                case, way = (item.callspec.params[name] for name in ("case", "way"))
                for line in lines(case, way, stack)[0 if item.get_closest_marker("twins") else 1 :]:
                    if (case, line) not in started:
                        started[case, line] = pool.submit(Job, cluster, root / str(len(started)), case, line)
    return lambda case, way, bare=False: started[case, lines(case, way, stack)[not bare]].result()
