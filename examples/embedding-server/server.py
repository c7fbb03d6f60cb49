"""Finds the topic that is closest in meaning to a text, with all-MiniLM-L6-v2 in plain NumPy.

python3 server.py PORT
curl 'http://127.0.0.1:PORT/?text=Will+it+rain+tomorrow'
"""

import json
import sys
from collections.abc import Iterable
from urllib.parse import parse_qs
from wsgiref.simple_server import make_server
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

LAYERS, HEADS = 6, 12
TOPICS = ["weather", "cooking", "football", "computers", "music", "travel"]

weights = load_file("/model/model.safetensors")
tokenizer = Tokenizer.from_file("/model/tokenizer.json")
tokenizer.no_padding()


def linear(x: np.ndarray, name: str) -> np.ndarray:
    return np.asarray(x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])


def normalise(x: np.ndarray, name: str) -> np.ndarray:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
    return np.asarray(x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"])


def attend(x: np.ndarray, name: str) -> np.ndarray:
    query, key, value = (
        linear(x, f"{name}.{part}").reshape(len(x), HEADS, -1).swapaxes(0, 1) for part in ("query", "key", "value")
    )
    scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(shares / shares.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)


def embed(text: str) -> np.ndarray:
    """Run BERT's encoder, and return the mean of its outputs as a unit vector."""
    ids = tokenizer.encode(text).ids
    word, position, kind = (weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type"))
    x = normalise(word[ids] + position[: len(ids)] + kind[0], "embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        attended = attend(x, f"{layer}.attention.self")
        x = normalise(x + linear(attended, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        wide = linear(x, f"{layer}.intermediate.dense")
        gelu = wide / 2 * (1 + np.tanh(0.79788456 * (wide + 0.044715 * wide**3)))
        x = normalise(x + linear(gelu, f"{layer}.output.dense"), f"{layer}.output")
    return np.asarray(x.mean(0) / np.linalg.norm(x.mean(0)))


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    texts = parse_qs(environ["QUERY_STRING"]).get("text")
    answer = {"topic": TOPICS[(topics @ embed(texts[0])).argmax()]} if texts else {"error": "give ?text="}
    start_response("200 OK" if texts else "400 Bad Request", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode() + b"\n"]


topics = np.stack([embed(topic) for topic in TOPICS])
print("loaded the model", flush=True)
make_server("127.0.0.1", int(sys.argv[1]), application).serve_forever()
