"""examples/search_service.py, deployed from its YAML file."""

import re

import httpx
import pytest

ANSWERS = {
    "How many people live in Berlin?": "Berlin has about 3.7 million inhabitants.",
    "why do cats purr": "A cat makes a low, rumbling sound when it is content.",
}
OTHERS = [
    "Berlin is well known for its museums.",
    "Many people live in flats.",
    "Dogs bark at cats.",
    *(f"Invoice {number} has been paid." for number in range(30)),
]


@pytest.mark.timeout(600)
def test_the_models_wake_from_zero_batch_their_work_and_find_the_answer(terminal, eventually):
    server, client = terminal.serve("search_service.yaml", "--metrics-export-port", "0")
    eventually(lambda: "is running at http://127.0.0.1:" in server.said(), timeout=280)

    def replicas():
        deployments = terminal.ask_serve("status", "--name", "search", "--json")["deployments"]
        return {name: sum(each["replica_states"].values()) for name, each in deployments.items()}

    for query in ({}, {"q": " "}, {"q": "x" * 1001}, {"q": "cats", "k": 0}):
        assert client.get("/search", params=query).status_code == 422
    for body in ([], [""], [7], {"text": "cats"}):
        assert client.post("/documents", json=body).status_code == 422
    assert client.get("/search", params={"q": "cats"}).json() == []
    assert replicas() == {"Search": 1, "Embedder": 0, "Reranker": 0}

    documents = [*OTHERS, *ANSWERS.values()]
    assert client.post("/documents", json=documents).json() == {"documents": len(documents)}
    for question, answer in ANSWERS.items():
        results = client.get("/search", params={"q": question}).json()
        assert len(results) == 3
        assert results[0]["text"] == answer
        assert results[0]["score"] > results[1]["score"] >= results[2]["score"]
    assert min(replicas().values()) >= 1

    url = re.search(r"Metrics are at (\S+)", server.said())[1]

    def batched(figure):
        text = httpx.get(url, trust_env=False).text
        return sum(map(float, re.findall(rf"serve_actual_batch_size_{figure}{{.*}} (\S+)", text)))

    texts = len(documents) + len(ANSWERS)
    eventually(lambda: batched("sum") == texts)
    assert batched("count") < texts

    server.terminate()
    assert server.wait() == 0
