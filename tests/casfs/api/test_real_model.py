import hashlib
import json
import re
from pathlib import Path

from safetensors import safe_open

from tests.support import real_model

PAGE = Path(__file__).parents[3] / "docs/python.md"


def hashed(array):
    return hashlib.sha256(array.tobytes()).digest()


def test_the_page_s_examples_give_the_hub_s_tensors_by_each_way(node, monkeypatch):
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    code = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    exec(code.replace("s3://example-images/casfs", node.store), page := {})

    right = real_model.hub_tensors()
    assert {dtype for dtype, _, _ in right.values()} == {"BF16"}
    hashes = {name: digest for name, (_, _, digest) in right.items()}
    with safe_open(page["folder"] / "model.safetensors", "numpy") as weights:
        assert {name: hashed(weights.get_tensor(name)) for name in weights.offset_keys()} == hashes
    assert {name: hashlib.sha256(each["data"]).digest() for name, each in page["tensors"].items()} == hashes
    assert hashed(page["embeddings"]) == hashes["model.embed_tokens.weight"]
    assert hashed(page["norm"]) == hashes["model.norm.weight"]
    assert set(json.loads(page["header"])) >= set(hashes)
