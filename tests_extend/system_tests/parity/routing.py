"""Sees which experts each router chose, and leaves mega_adapt's choice of paths as it was."""

import contextlib
from unittest import mock

import torch
from megatron.core.transformer.moe.router import TopKRouter


class Routing:
    def __init__(self):
        self.masks = {}  # each router's latest choice, as [tokens, experts]
        self.ran_our_kernel = False

    @contextlib.contextmanager
    def watching(self, ours):
        with contextlib.ExitStack() as stack:

            def wrap(holder, name, wrapper):
                original = getattr(holder, name)
                stack.enter_context(mock.patch.object(holder, name, wrapper(original)))

            wrap(TopKRouter, "__call__", self._stocks_router)
            if ours:
                from mega_adapt.patches.moe import layer, router, stock_cases

                wrap(stock_cases, "why_stock", _with_the_routers_unwrapped)
                wrap(layer, "route", self._our_router)
                wrap(router, "choose_experts", self._our_kernel)
            yield

    def _mask(self, router, chosen):
        """It is written in place, so that a CUDA graph writes it again at each replay."""
        if router not in self.masks:
            shape = len(chosen), router.config.num_moe_experts
            self.masks[router] = chosen.new_zeros(shape, dtype=torch.bool)
        return self.masks[router]

    def _stocks_router(self, call):
        def watched(router, *args, **options):
            weights, mask = call(router, *args, **options)
            self._mask(router, mask).copy_(mask)
            return weights, mask

        return watched

    def _our_router(self, route):
        def watched(router, *args, **options):
            weights, ids = _with_the_routers_unwrapped(route)(router, *args, **options)
            self._mask(router, ids).zero_().scatter_(1, ids.long(), True)
            return weights, ids

        return watched

    def _our_kernel(self, choose):
        def watched(*args, **options):
            self.ran_our_kernel = True
            return choose(*args, **options)

        return watched


def _with_the_routers_unwrapped(function):
    """We would leave a router to stock if we saw that its call is wrapped."""

    def unwrapped(*args, **options):
        wrapper = TopKRouter.__call__
        del TopKRouter.__call__
        try:
            return function(*args, **options)
        finally:
            TopKRouter.__call__ = wrapper

    return unwrapped
