"""Equal losses would also come from eight devices that each do all the work. These cases show that it is shared."""

import pytest
from encoder import BATCH, WIDTH, Layout, batch, mesh_of, new_weights


@pytest.mark.parametrize(("layout", "parts"), [("single", 1), ("data", 8), ("model", 2)])
def test_a_device_holds_only_its_part_of_the_batch(layout: Layout, parts: int) -> None:
    tokens, _ = batch(mesh_of(layout), seed=0, step=1)
    assert {len(shard.data) for shard in tokens.addressable_shards} == {BATCH // parts}


@pytest.mark.parametrize(("layout", "parts"), [("single", 1), ("data", 1), ("model", 4)])
def test_a_device_holds_only_its_part_of_the_weights(layout: Layout, parts: int) -> None:
    weights = new_weights(mesh_of(layout), seed=0)
    assert {len(shard.data) for shard in weights["down"].addressable_shards} == {4 * WIDTH // parts}
