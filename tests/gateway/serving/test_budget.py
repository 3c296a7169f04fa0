import pytest

from llama_gateway.errors import GatewayError
from llama_gateway.limits import MIB
from llama_gateway.serving.budget import Budget, Lease


def test_large_bodies_share_a_budget_that_leaves_room_for_small_ones():
    budget = Budget(2048 * MIB)
    first, second = Lease(budget), Lease(budget)
    first.reserve(500 * MIB)  # over the budget, but alone
    for lease, size, status in ((first, 600 * MIB, 413), (second, MIB, 429)):
        with pytest.raises(GatewayError) as caught:
            lease.reserve(size)
        assert caught.value.status == status
    second.reserve(1000)
    first.release()
    second.reserve(MIB)
    assert budget.bodies == MIB + 1000


def test_small_bodies_are_bounded_too():
    budget = Budget(2048 * MIB)
    with pytest.raises(GatewayError, match="fill the 256 MiB"):
        for _ in range(2049):
            Lease(budget).reserve(MIB // 8)
    assert budget.bodies == 256 * MIB


def test_an_item_gives_back_only_its_own_part_of_a_request():
    budget = Budget(None)
    request = Lease(budget)
    request.reserve(300 * MIB)
    item = Lease(request)
    item.reserve(100 * MIB)  # The request is over the limit, but it is alone.
    assert (budget.bodies, request.held) == (400 * MIB, 400 * MIB)
    item.release()
    assert (budget.bodies, request.held) == (300 * MIB, 300 * MIB)
