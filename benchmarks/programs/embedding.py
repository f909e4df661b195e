"""A sentence embedder behind HTTP, which batches the requests of 32 connections."""

import json

import http_load
import measure
import ray
from ray import serve

BATCH = 32
SENTENCE = b"A glint of sun on the sea shows from orbit where the water is calm."


@serve.deployment(max_ongoing_requests=2 * BATCH, ray_actor_options={"num_cpus": measure.CPUS})
class Embedder:
    def __init__(self, folder):
        import torch
        import transformers

        torch.set_num_threads(measure.CPUS)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)

    def embed(self, sentences):
        tokens = self.tokenizer(sentences, padding=True, return_tensors="pt")
        mask = tokens["attention_mask"].unsqueeze(-1)
        return ((self.model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).tolist()

    def alone(self, count):
        """The model's own rate, with full batches and no server."""
        batch = [SENTENCE.decode()] * BATCH
        return BATCH * measure.per_second(lambda n: [self.embed(batch) for _ in range(n)], count)

    @serve.batch(max_batch_size=BATCH)
    async def embed_together(self, sentences):
        return self.embed(sentences)

    async def __call__(self, request):
        return await self.embed_together((await request.body()).decode())


port = http_load.free_port()
url = f"http://127.0.0.1:{port}/"
ray.init(num_cpus=measure.CPUS)
serve.start(http_options={"port": port})
folder = measure.downloaded("sentence-transformers/all-MiniLM-L6-v2")
handle = serve.run(Embedder.bind(folder), logging_config={"enable_access_log": False})
assert len(json.loads(http_load.post(url, SENTENCE))) == 384
alone = handle.alone.remote(60).result()
per_s, p50_ms, p99_ms = http_load.wrk(url, BATCH, SENTENCE)
measure.report(per_s=per_s, of_alone=100 * per_s / alone, p50_ms=p50_ms, p99_ms=p99_ms)
serve.shutdown()
