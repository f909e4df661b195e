"""examples/stream_tokens.py, run by `sunglint serve run`."""

import re

import pytest

MODEL = "distilbert/distilgpt2"
PROMPT = "Once upon a time"


def generated(prompt, count):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(prompt, return_tensors="pt")
    [tokens] = AutoModelForCausalLM.from_pretrained(MODEL).generate(
        **inputs, max_new_tokens=count, do_sample=False, no_repeat_ngram_size=3
    )
    return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.timeout(600)
def test_tokens_stream_until_the_client_leaves_and_those_owed_add_a_replica(terminal, eventually):
    server, client = terminal.serve("stream_tokens:app")
    expected = generated(PROMPT, 20)
    eventually(lambda: "is running at http://127.0.0.1:" in server.said(), timeout=280)

    with client.stream("POST", "/", json={"prompt": PROMPT, "max_tokens": 20}) as reply:
        pieces = list(reply.iter_text())
    assert "".join(pieces) == expected
    assert len(pieces) > 1

    for body, complaint in (
        ({"prompt": " "}, "The prompt is empty"),
        ({"prompt": " a" * 1000}, "has 1000 tokens and max_tokens is 50, but the model holds 1024"),
        ({"prompt": PROMPT, "max_tokens": 0}, "max_tokens"),
    ):
        reply = client.post("/", json=body)
        assert reply.status_code == 422
        assert complaint in reply.text

    def decisions():
        return terminal.ask_serve("explain", "default", "--format", "json")

    # One request at a time is below the default rule's target, so only the metric can do this.
    assert decisions() == []
    with client.stream("POST", "/", json={"prompt": PROMPT, "max_tokens": 1000}) as reply:
        pieces = reply.iter_text()
        assert expected.startswith(next(pieces)[: len(expected)])
        [decision] = eventually(decisions, timeout=120)
    assert (decision["from"], decision["to"]) == (1, 2)
    assert 1 < float(re.match(r"the policy asked for ([\d.]+)", decision["reason"])[1]) <= 2.5

    ended = eventually(lambda: re.search(r"Made (\d+) of 1000 tokens", server.said()))
    assert 0 < int(ended[1]) < 1000

    def replicas():
        deployments = terminal.ask_serve("status", "--name", "default", "--json")["deployments"]
        return deployments["Writer"]["replica_states"]

    eventually(lambda: replicas() == {"RUNNING": 2}, timeout=120)
    server.terminate()
    assert server.wait() == 0
