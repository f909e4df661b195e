"""Stream a language model's tokens over HTTP, and scale on the tokens that are still owed.

    pip install ".[serve]" fastapi torch "transformers>=5.27"
    cd examples && sunglint serve run stream_tokens:app

    curl -N localhost:8000 --json '{"prompt": "Once upon a time", "max_tokens": 900}'
    sunglint serve explain default

A count of requests says little here, since one may be a hundred times the work of another.
"""

import asyncio
import logging

import torch
from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, NoRepeatNGramLogitsProcessor

from sunglint import serve

MODEL = "distilbert/distilgpt2"
TOKENS_PER_REPLICA = 400

api = FastAPI(title="Tokens")


def by_tokens_owed(context):
    """The policy. It gets each replica's figure, averaged over `look_back_period_s`."""
    owed = context.aggregated_metrics.get("tokens_owed", {})
    return sum(owed.values()) / TOKENS_PER_REPLICA, context.policy_state


@serve.deployment(
    max_ongoing_requests=8,
    autoscaling_config={
        "min_replicas": 1,
        "max_replicas": 2,
        "look_back_period_s": 2,
        "policy": {"policy_function": by_tokens_owed},
    },
)
@serve.ingress(api)
class Writer:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL)
        self.no_repeats = NoRepeatNGramLogitsProcessor(3)
        self.owed = 0

    def record_autoscaling_stats(self):
        return {"tokens_owed": self.owed}

    @api.post("/")
    async def complete(
        self, prompt: str = Body(max_length=20_000), max_tokens: int = Body(50, ge=1)
    ):
        # Check before the stream begins: after that, the status has been sent.
        if not prompt.strip():
            raise HTTPException(422, "The prompt is empty.")
        tokens = self.tokenizer.encode(prompt, verbose=False)
        if len(tokens) + max_tokens > (most := self.model.config.n_positions):
            problem = f"The prompt has {len(tokens)} tokens and max_tokens is {max_tokens}"
            raise HTTPException(422, f"{problem}, but the model holds {most} in all.")
        return StreamingResponse(self.generate(tokens, max_tokens), media_type="text/plain")

    async def generate(self, tokens, max_tokens):
        decoder, cache, made = DecodeStream(skip_special_tokens=True), None, 0
        self.owed += max_tokens
        try:
            while made < max_tokens:
                # If the client hangs up, this is cancelled, and no further token is made.
                token, cache = await asyncio.to_thread(self.next_token, tokens, cache)
                if token == self.tokenizer.eos_token_id:
                    break
                tokens.append(token)
                made += 1
                self.owed -= 1
                # A token may be part of a character. The decoder keeps it until the rest comes.
                if text := decoder.step(self.tokenizer.backend_tokenizer, token):
                    yield text
        finally:
            self.owed -= max_tokens - made
            logging.getLogger("ray.serve").info("Made %d of %d tokens.", made, max_tokens)

    def next_token(self, tokens, cache):
        ids = torch.tensor([tokens])
        with torch.inference_mode():
            unseen = ids if cache is None else ids[:, -1:]
            output = self.model(unseen, cache=cache, logits_to_keep=1)
            scores = self.no_repeats(ids, output.logits[:, -1])
        return int(scores.argmax()), output.cache


app = Writer.bind()
