from stepcheck_reference.blocks import BlockPool


def cached(pool, *hashes):
    blocks = pool.allocate(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    return blocks


def test_empty_blocks_go_first_then_the_least_recently_used_tail_first():
    pool = BlockPool(5)
    old, new = cached(pool, b"a", b"ab"), cached(pool, b"x", b"xy")
    assert pool.allocate(5) == (4, old[1], old[0], new[1], new[0])
    assert pool.find([b"a"]) == pool.find([b"x"]) == ()


def test_a_hit_makes_a_block_recent():
    pool = BlockPool(2)
    old, new = cached(pool, b"a"), cached(pool, b"x")
    pool.hold(pool.find([b"a"]))
    pool.release(old)
    assert pool.allocate(1) == new


def test_a_shared_block_is_free_only_after_its_last_holder():
    pool = BlockPool(1)
    blocks = pool.allocate(1)
    pool.hold(blocks)
    pool.release(blocks)
    assert pool.free == 0
    pool.release(blocks)
    assert pool.free == 1


def test_a_duplicate_does_not_displace_the_published_block():
    pool = BlockPool(2)
    first, duplicate = cached(pool, b"a"), cached(pool, b"a")
    assert pool.allocate(1) == duplicate
    assert pool.find([b"a"]) == first


def test_a_lookup_ends_at_the_first_miss():
    pool = BlockPool(2)
    blocks = cached(pool, b"a", b"abc")
    assert pool.find([b"a", b"ab", b"abc"]) == blocks[:1]
