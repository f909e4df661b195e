"""examples/embed.py, on an untidy folder, through a kill."""

import contextlib
import os
import random
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

CAFE = "The café’s crème brûlée costs €5.\nIt is “lovely”."  # noqa: RUF001
TOPICS = {
    "cats.txt": "A kitten purrs and chases a ball of wool.",
    "pets/more pets/CATS.MD": "Cats like to play with yarn.",
    "_drafts/[1] 50% #é?*.rst": "The central bank raised interest rates.",
    "year=2024/notes.txt": "Inflation has made loans more expensive.",
}
SAVED = {f"saved/{name}.txt": name for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")}
# Words of several tokens, so that a cut by words or by characters would not fit.
LONG = " ".join(f"unmistakability{number}" for number in range(300))
NOT_DOCUMENTS = {
    "empty.txt": b"",
    "blank.txt": b"\xef\xbb\xbf \r\n",
    "binary.txt": random.Random(0).randbytes(2000),
    "zeros.txt": bytes(100),
    "photo.png": b"\x89PNG\r\n\x1a\n",
    ".hidden.txt": b"hidden",
    ".git/notes.txt": b"hidden",
}


def write_documents(folder):
    """Return the text that each document holds."""
    texts = TOPICS | dict.fromkeys(SAVED, CAFE) | {"long.txt": LONG}
    # These come last, and take long enough for the kill to find some undone.
    texts |= {f"z/{n:03}.txt": f"Report {n}." + " All is well." * 30 for n in range(128)}
    files = {name: text.encode() for name, text in texts.items()} | NOT_DOCUMENTS
    files |= {name: CAFE.replace("\n", "\r\n").encode(codec) for name, codec in SAVED.items()}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "broken link.txt").symlink_to("nowhere")
    with contextlib.suppress(OSError):  # Some file systems take only UTF-8 names.
        (folder / os.fsdecode(b"caf\xe9.txt")).write_text("Its name is from an old archive.")
    return texts


@pytest.mark.timeout(600)
def test_a_killed_job_resumes_and_embeds_each_passage_once(terminal, tmp_path, eventually):
    folder, output = tmp_path / "my documents", tmp_path / "output"
    texts = write_documents(folder)

    def written():
        return {path: path.stat().st_mtime_ns for path in output.glob("passages/*.parquet")}

    program = terminal.launch("embed.py", folder, output)
    eventually(lambda: program.said() and len(written()) >= 2, timeout=280)
    program.kill()
    said = program.log.read_text()
    eventually(lambda: not terminal.processes())
    before = written()
    done = {path for file in before for path in pq.read_table(file)["path"].to_pylist()}
    assert 0 < len(done) < len(texts)

    resumed = terminal.run("embed.py", folder, output)

    assert before.items() <= written().items()
    rows = pq.read_table(output / "passages").to_pylist()
    rows.sort(key=lambda row: (row["path"], row["number"]))
    found = {}
    for row in rows:
        passages = found.setdefault(row["path"].removeprefix(f"{folder}/"), [])
        assert row["number"] == len(passages)
        passages.append(row)
    assert {name: " ".join(row["text"] for row in each) for name, each in found.items()} == texts
    embedded = re.search(r"MapBatches\(Embed\)\n  Out: (\d+) rows", resumed.stdout)
    assert int(embedded[1]) == sum(row["path"] not in done for row in rows)

    # Passages fill what the model reads, and none goes beyond it.
    model = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_truncation()
    lengths = [len(tokenizer.encode(row["text"])) for row in found["long.txt"]]
    assert 240 < max(lengths) <= 256

    vectors = np.array([found[name][0]["embedding"] for name in TOPICS])
    assert vectors.shape == (4, 384)
    assert np.argsort(-vectors @ vectors.T)[:, 1].tolist() == [1, 0, 3, 2]

    skipped = re.findall(rf"Skipped {re.escape(str(folder))}/(.*?):", said + resumed.stderr)
    odd = {"caf\\udce9.txt"} if list(folder.glob("caf*")) else set()
    assert set(skipped) == {"binary.txt", "zeros.txt", "photo.png", "broken link.txt", *odd}
