"""Embed a folder of documents into Parquet, in a job that resumes where it was killed.

    pip install ".[data]" sentence-transformers charset-normalizer
    python examples/embed.py DOCUMENTS OUTPUT

OUTPUT/passages gets a row for each passage: `path`, `number`, `text` and `embedding`.
OUTPUT/progress records which documents are done, so each further run embeds only the others.
A document is known by its path. After editing one, delete OUTPUT to start again.
"""

import argparse
import math
import sys
from pathlib import Path

import charset_normalizer
from sentence_transformers import SentenceTransformer

import sunglint as ray
from sunglint.data.checkpoint import CheckpointConfig

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SUFFIXES = (".txt", ".md", ".rst")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
DOCUMENTS_PER_BATCH = 16


def find_documents(folder):
    for path in sorted(folder.rglob("*")):
        if path.is_dir() or any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if not (path.is_file() and path.suffix.lower() in SUFFIXES):
            print(f"Skipped {path}: not a {', '.join(SUFFIXES)} file.", file=sys.stderr)
        elif str(path).encode(errors="ignore").decode() != str(path):
            print(f"Skipped {path}: rename it, as its name is not UTF-8.", file=sys.stderr)
        else:
            yield str(path)


def decode(row):
    text = charset_normalizer.from_bytes(row["bytes"], cp_isolation=ENCODINGS).best()
    if text is None or "\0" in str(text):
        problem = f"it has NUL bytes, or is not text in {', '.join(ENCODINGS)}"
        print(f"Skipped {row['path']}: {problem}.", file=sys.stderr)
        return []
    return [{"path": row["path"], "text": "\n".join(str(text).splitlines())}]


class Embed:
    """Each actor of the pool loads the model once."""

    def __init__(self):
        self.model = SentenceTransformer(MODEL)

    def split(self, text):
        """The model ignores what follows its first 256 tokens, so cut the text between words."""
        most = self.model.max_seq_length - 2  # It adds a token at each end.
        tokens = self.model.tokenizer(text, add_special_tokens=False, verbose=False)
        words, first = tokens.word_ids(), 0
        while first < len(words):
            end = first + most
            end = words.index(words[end], first) if end < len(words) else len(words)
            yield text[tokens.token_to_chars(first).start : tokens.token_to_chars(end - 1).end]
            first = end

    def __call__(self, batch):
        rows = [
            (path, number, passage)
            for path, text in zip(batch["path"], batch["text"], strict=True)
            for number, passage in enumerate(self.split(text))
        ]
        if rows:
            paths, numbers, texts = map(list, zip(*rows, strict=True))
            vectors = self.model.encode(texts, normalize_embeddings=True)
            yield {"path": paths, "number": numbers, "text": texts, "embedding": vectors}


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("documents", type=Path, help="a folder, which is searched at any depth")
parser.add_argument("output", type=Path, help="a folder for this job alone")
args = parser.parse_args()
if not (paths := list(find_documents(args.documents.resolve()))):
    parser.error(f"{args.documents} is not a folder with {', '.join(SUFFIXES)} files")

# Work is committed block by block, so with small blocks a kill loses little.
blocks = math.ceil(len(paths) / DOCUMENTS_PER_BATCH)
files = ray.data.read_binary_files(paths, include_paths=True, override_num_blocks=blocks)
passages = files.flat_map(decode).map_batches(Embed, batch_size=DOCUMENTS_PER_BATCH)
passages.context.checkpoint_config = CheckpointConfig(
    "path", args.output / "progress", delete_checkpoint_on_success=False
)
passages.write_parquet(args.output / "passages")
print(passages.stats())
