"""Encode text with all-MiniLM-L6-v2, through its ONNX export."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

ENCODER = "Xenova/all-MiniLM-L6-v2"  # the ONNX export of sentence-transformers/all-MiniLM-L6-v2
BATCH_SIZE = 64
MAX_TOKENS = 128


def encode_tokens(sentences: list[str]) -> list[np.ndarray]:
    """Return each sentence's (n_tokens, 384) float32 token vectors, with the start and end markers."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(sentences)
    sequences = [list(encoding.ids)[: min(sum(encoding.attention_mask), MAX_TOKENS)] for encoding in encodings]
    order = np.argsort([len(sequence) for sequence in sequences], kind="stable")  # batches then need little padding
    sorted_vectors = list(_run_encoder([sequences[index] for index in order]))
    return [sorted_vectors[rank] for rank in np.argsort(order)]


def pool_tokens(token_vectors: list[np.ndarray]) -> np.ndarray:
    """Return the mean-pooled, normalized float32 sentence embeddings."""
    return normalize_rows(np.array([vectors.mean(axis=0) for vectors in token_vectors]))


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _run_encoder(sequences: list[list[int]]) -> Iterator[np.ndarray]:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
    for batch in batched(sequences, BATCH_SIZE, strict=False):
        padded_length = max(map(len, batch))
        token_ids = np.array([sequence + [0] * (padded_length - len(sequence)) for sequence in batch])
        attention_mask = (token_ids > 0).astype(np.int64)
        inputs = {"input_ids": token_ids, "attention_mask": attention_mask, "token_type_ids": np.zeros_like(token_ids)}
        for sequence, hidden_states in zip(batch, session.run(None, inputs)[0], strict=True):
            yield hidden_states[: len(sequence)]
