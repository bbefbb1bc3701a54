import random
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import small_models
from common import SMALL, compare
from servers import Server, run_of, wait_for


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, small_models.save(tmp_path, "llama"), SMALL) as server:
        server.wait_until_ready()
        yield server


def test_overlapping_requests_with_cancellation_and_preemption(server):
    rng = random.Random(0)
    # Most prompts end just short of a block, so that they need another while they decode.
    lengths = [rng.choice([30, 120, 124, 250, 252, 380]) for _ in range(32)]
    prompts = [rng.choices(range(3, 256), k=n) for n in lengths]

    def ask(i, name, cancel=False):
        options = {"headers": {"X-Request-Id": f"{name}{i}x"}, "cache_salt": uuid.uuid4().hex}
        with server.complete(prompts[i], 100 if cancel else 16, stream=True, **options) as stream:
            result = run_of(*islice(stream, 3 if cancel else None))
        if cancel:
            return None
        assert len(result["tokens"]) == 16
        return result

    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(lambda i: ask(i, "busy", cancel=i % 4 == 3), range(32)))

    preempted = set(map(int, re.findall(r"busy(\d+)x\S* was preempted", server.log())))
    others = [i for i, result in enumerate(results) if result and i not in preempted]
    assert preempted
    assert len(others) >= 12
    errors = [e for i in others for e in compare(results[i], ask(i, "solo"))]
    print(f"{len(preempted)} preempted; {len(errors)} of {16 * len(others)} tokens as solo")
    assert len(errors) >= 14 * len(others)

    def last_line():
        return re.findall("SFI since the start.*", server.log())[-1]

    wait_for(lambda: last_line().endswith(" 0 requests hold state"), last_line)
    assert float(re.search(r"([\d.]+)% fast", last_line())[1]) > 50

    metrics = server.metrics
    wait_for(lambda: metrics().get('decode_steps{kind="fast"}', 0) >= 10 * len(others), metrics)
    assert 0 <= metrics()["fast_step_share"] <= 1
    assert 0.2 < metrics()["cache_read_share"] < 3
    assert not re.search("ERROR|Traceback", server.log().partition("startup complete")[2])
