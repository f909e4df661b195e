"""A search service: FastAPI in front of a batched embedder and a reranker that scale from zero.

    pip install ".[serve]" fastapi sentence-transformers
    cd examples && sunglint serve run search_service.yaml

    curl localhost:8000/documents --json '["Cats purr when content.", "Paris is in France."]'
    curl 'localhost:8000/search?q=happy+pets'

No model is loaded until a request needs it. The documents are kept in one replica's memory.
"""

import asyncio
from typing import Annotated

import numpy as np
from fastapi import Body, FastAPI, Query
from pydantic import StringConstraints
from sentence_transformers import CrossEncoder, SentenceTransformer

from sunglint import serve

SHORTLIST = 20
# The embedder reads only about a paragraph. embed.py shows how to split longer documents.
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]

api = FastAPI(title="Search")


@serve.deployment(max_ongoing_requests=64)
class Embedder:
    def __init__(self):
        self.model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def embed(self, texts):
        """Each caller passes one text. On a thread, the model lets the next batch gather."""
        return list(await asyncio.to_thread(self.model.encode, texts, normalize_embeddings=True))


@serve.deployment(max_ongoing_requests=1)
class Reranker:
    """Reads the query together with each text, which is slower than comparing, and more exact."""

    def __init__(self):
        self.model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")

    def rank(self, query, texts):
        ranked = self.model.rank(query, texts, return_documents=True)
        return [{"text": each["text"], "score": float(each["score"])} for each in ranked]


@serve.deployment(max_ongoing_requests=100)
@serve.ingress(api)
class Search:
    def __init__(self, embedder, reranker):
        self.embedder, self.reranker = embedder, reranker
        self.vectors = {}

    @api.post("/documents")
    async def add(self, texts: Annotated[list[Text], Body(min_length=1, max_length=1000)]):
        vectors = await asyncio.gather(*(self.embedder.embed.remote(text) for text in texts))
        self.vectors.update(zip(texts, vectors, strict=True))
        return {"documents": len(self.vectors)}

    @api.get("/search")
    async def search(self, q: Text, k: Annotated[int, Query(ge=1, le=SHORTLIST)] = 3):
        if not self.vectors:
            return []
        query = await self.embedder.embed.remote(q)
        texts = list(self.vectors)
        nearest = np.argsort(-np.stack(list(self.vectors.values())) @ query)[:SHORTLIST]
        return (await self.reranker.rank.remote(q, [texts[i] for i in nearest]))[:k]


app = Search.bind(Embedder.bind(), Reranker.bind())
