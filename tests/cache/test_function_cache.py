import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from support.reference import shared
from tilefwk.cache.blobs import CoreType, Task, call_program, decode_function, encode_function
from tilefwk.cache.function_cache import FunctionCache


def key(number):
    return f"{number:016x}"


def leaf(code=b"leaf"):
    return encode_function([Task(CoreType.AIV, 0)], [code])


def calling(*numbers):
    tasks = [Task(CoreType.AIV, index) for index in range(len(numbers))]
    return encode_function(tasks, [call_program(key(number)) for number in numbers])


def test_counters_follow_the_vendors_trace():
    trace = json.loads(shared("vectors/function_cache_vectors.json").read_text())["counter_trace"]
    cache = FunctionCache()

    def get():
        return "miss" if cache.get(key(1)) is None else "hit"

    def resolve():
        found = cache.build_hash_dict(decode_function(calling(1, 1, 9))).functions
        return f"keys { {int(name, 16) for name in found} }"

    steps = [
        lambda: None,
        get,
        lambda: cache.insert(key(1), leaf()),
        get,
        lambda: cache.insert(key(1), calling(3)),
        lambda: "B" if cache.get_function(key(1)).callees() == [key(3)] else "A",
        None,  # inserts kinds of function that have no blobs, and so do not exist here
        lambda: cache.insert(key(3), leaf()),
        resolve,
        cache.reset,
        get,
    ]
    for step, expected in zip(steps, trace, strict=True):
        if step:
            assert (step() or "-") == expected["result"]
        assert (cache.size(), cache.hit_rate()) == (expected["size"], expected["hit_rate"])


def test_missing_damaged_and_cyclic_callees_are_reported():
    stored = {key(1): calling(2, 9), key(2): calling(1, 3), key(3): replace(leaf(), topo=b"")}
    result = FunctionCache(stored.get).build_hash_dict(decode_function(calling(1, 2)))
    assert set(result.functions) == {key(1), key(2)}
    assert result.missing == (key(3), key(9))
    assert result.cyclic == (key(1),)


def test_deep_and_shared_callees_are_walked_once():
    stored = {key(number): calling(number + 1, number + 1) for number in range(1500)}
    stored[key(1500)] = leaf()
    result = FunctionCache(stored.get).build_hash_dict(decode_function(calling(0)))
    assert (len(result.functions), result.missing, result.cyclic) == (1501, (), ())


def test_a_miss_is_loaded_once_and_again_after_a_reset():
    asked = []
    cache = FunctionCache(lambda name: asked.append(name) or {key(1): leaf()}.get(name))
    assert cache.get(key(1)) == cache.get(key(1)) == leaf()
    assert cache.get(key(2)) is None
    cache.reset()
    assert cache.get(key(1)) == leaf()
    assert asked == [key(1), key(2), key(1)]
    assert cache.hit_rate() == "3/4"


def test_an_insert_made_during_a_load_is_kept():
    cache = FunctionCache(lambda name: cache.insert(name, leaf(b"new")) or leaf(b"old"))
    assert cache.get(key(1)) == leaf(b"new")


def test_threads_lose_no_entry_and_no_count():
    cache, value = FunctionCache(), leaf()

    def work(thread):
        for number in range(thread * 500, (thread + 1) * 500):
            cache.get(key(number))
            cache.insert(key(number), value)
            cache.get(key(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert (cache.size(), cache.hit_rate()) == (4000, "4000/8000")
