"""Sentence embeddings from all-MiniLM-L6-v2, run by ONNX Runtime."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from long_context_retrieval.errors import WorkspaceError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# A pinned commit keeps stored vectors comparable, and a cached copy then needs no network.
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
WEIGHTS = "onnx/model_quantized.onnx"
MODEL = f"{REPOSITORY}@{REVISION}/{WEIGHTS}"

WINDOW_TOKENS = 254  # The model's 256, less its two special tokens.
OVERLAP_TOKENS = 32


class Embedder:
    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(_download("tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # Idle threads would otherwise spin, and take the cores that other rollouts need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            _download(WEIGHTS), options, providers=["CPUExecutionProvider"]
        )

    def passages(self, text: str) -> list[str]:
        """Overlapping slices of `text` that each fit the model and together cover it."""
        spans = self._tokenizer.encode(text, add_special_tokens=False).offsets
        if not spans:
            return []
        starts = range(0, max(len(spans) - OVERLAP_TOKENS, 1), WINDOW_TOKENS - OVERLAP_TOKENS)
        windows = (spans[start : start + WINDOW_TOKENS] for start in starts)
        return [text[window[0][0] : window[-1][1]] for window in windows]

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for each text, from as much of its start as fits the model."""
        # One at a time: the quantised model scales by batch, so neighbours would shift a vector.
        return np.stack([self._embed(text) for text in texts])

    def _embed(self, text: str) -> NDArray[np.float32]:
        *tokens, closer = self._tokenizer.encode(text).ids
        ids = np.array([[*tokens[: WINDOW_TOKENS + 1], closer]], dtype=np.int64)
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean: NDArray[np.float32] = self._session.run(None, feed)[0][0].mean(axis=0)
        mean /= np.linalg.norm(mean)
        return mean


@cache
def embedder() -> Embedder:
    return Embedder()


def _download(name: str) -> str:
    try:
        return hf_hub_download(REPOSITORY, name, revision=REVISION)
    except OSError as error:
        raise WorkspaceError(
            f"the embedding model {REPOSITORY} is not cached and could not be downloaded from "
            f"the Hugging Face hub: {error}"
        ) from error
