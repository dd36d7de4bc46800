"""`DistributedTest`: a pytest class whose tests each run on several ranks."""

import functools

import pytest

from tests_extend.harness.launcher import run_on_ranks


class DistributedTest:
    """Runs each test in `world_size` processes, with torch.distributed initialised.

    `world_size` may be a list, to run each test at several sizes. Fixtures and parameters are
    made in pytest's process and pickled to the ranks, along with its environment variables.

    The processes serve one test after another. In between, all that a test changed in Megatron, in
    mega_adapt and in torch.distributed is undone. Set `fresh` if it changes anything else.
    """

    world_size = 2
    timeout = 300  # seconds, after which a test counts as hung
    fresh = False  # whether each test needs processes of its own

    def pytest_generate_tests(self, metafunc):
        if not isinstance(self.world_size, int):
            metafunc.parametrize("_ranks", self.world_size, indirect=True, ids="{}ranks".format)

    @pytest.fixture(autouse=True)
    def _ranks(self, request):
        test = request.node.obj
        self.world_size = getattr(request, "param", self.world_size)

        @functools.wraps(test)
        def launch(**arguments):
            __tracebackhide__ = True
            call = functools.partial(test, **arguments)
            run_on_ranks(call, self.world_size, self.timeout, self.fresh)

        request.node.obj = launch
        yield
        request.node.obj = test
