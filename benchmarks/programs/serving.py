"""What serving costs, with handlers that do nothing."""

import asyncio

import http_load
import measure
import ray
from ray import serve
from starlette.responses import StreamingResponse

PORT = http_load.free_port()
LOOP = asyncio.new_event_loop()  # Tuned Ray ties a handle to the first loop that calls it.
OPTIONS = {"max_ongoing_requests": 128, "ray_actor_options": {"num_cpus": 0}}


@serve.deployment(**OPTIONS)
class Hello:
    async def __call__(self, request=None):
        return "hello"


@serve.deployment(**OPTIONS)
async def echo(request):
    return await request.body()


@serve.deployment(**OPTIONS)
class Tokens:
    async def count(self, count):
        for _ in range(count):
            yield "token\n"

    async def __call__(self, request):
        return StreamingResponse(self.count(await request.json()))


def deploy(deployment, name):
    quiet = {"enable_access_log": False}
    handle = serve.run(deployment.bind(), name=name, route_prefix=f"/{name}", logging_config=quiet)
    return handle, f"http://127.0.0.1:{PORT}/{name}"


async def call_in_turn(count):
    for _ in range(count):
        assert await hello.remote() == "hello"


def stream_over_http(count):
    assert http_load.post(tokens_url, b"%d" % count) == b"token\n" * count


async def stream_over_handle(count):
    items = tokens.options(stream=True).count.remote(count)
    assert [item async for item in items] == ["token\n"] * count


def awaited_per_second(work, count):
    return measure.per_second(lambda count: LOOP.run_until_complete(work(count)), count)


ray.init(num_cpus=measure.CPUS)
serve.start(http_options={"port": PORT})
hello, hello_url = deploy(Hello, "hello")
assert http_load.post_when_up(hello_url) == b"hello"
first_reply_s = measure.since_launch_s()

_, echo_url = deploy(echo, "echo")
tokens, tokens_url = deploy(Tokens, "tokens")
figures = http_load.overhead(hello_url, echo_url)

asleep = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 2}
_, asleep_url = deploy(Hello.options(autoscaling_config=asleep), "asleep")
from_zero_s, reply = measure.timed(http_load.post, asleep_url)
assert reply == b"hello"

measure.report(
    **figures,
    first_reply_s=first_reply_s,
    from_zero_s=from_zero_s,
    handle_round_trips=awaited_per_second(call_in_turn, 2_000),
    http_chunks=measure.per_second(stream_over_http, 20_000),
    handle_items=awaited_per_second(stream_over_handle, 5_000),
)
serve.shutdown()
