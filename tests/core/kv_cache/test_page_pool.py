from mlxserve.core.kv_cache.page_pool import PagePool, page_key


def use_and_cache(pool, name, count):
    pages = pool.acquire((), count)
    keys = [page_key(name, [index]) for index in range(count)]
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    pool.release(pages)
    return keys


def test_a_huge_capacity_costs_nothing_until_it_is_used():
    pool = PagePool(capacity_pages=10**9, initial_pages=8)
    pool.acquire((), 8)
    assert pool.allocated_pages == 8
    pool.acquire((), 100)
    assert pool.allocated_pages == 108


def test_growth_is_geometric():
    pool, sizes = PagePool(10_000, 8), set()
    while pool.acquire((), 1):
        sizes.add(pool.allocated_pages)
    assert max(sizes) == 10_000
    assert len(sizes) <= 20


def test_cached_pages_alone_do_not_swell_the_pool_for_ever():
    pool = PagePool(10**9, 8)
    prompts = [use_and_cache(pool, b"%d" % n, 10) for n in range(500)]
    assert 40 <= pool.allocated_pages <= 60
    assert all(pool.find(key) is not None for keys in prompts[-4:] for key in keys)


def test_eviction_takes_the_end_of_the_oldest_prefix():
    pool = PagePool(6, 6)
    old, new = use_and_cache(pool, b"old", 3), use_and_cache(pool, b"new", 3)
    pool.acquire((), 2)
    assert [pool.find(key) is not None for key in old + new] == [True, False, False, True, True, True]


def test_a_refused_request_holds_nothing():
    pool = PagePool(4, 4)
    cached = [pool.find(key) for key in use_and_cache(pool, b"", 3)]
    assert pool.acquire(cached, 2) is None
    assert pool.used_pages == 0
    assert pool.acquire(cached, 1)[:3] == cached
