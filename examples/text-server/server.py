"""An HTTP server that continues a text with distilgpt2, written so that casfs can checkpoint it once it has loaded.

curl 'http://127.0.0.1:8000/?text=Once+upon+a+time'
"""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = os.environ.get("MODEL", "/model")
NEW_TOKENS = 8
MAX_TOKENS = 512

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)


def continue_text(text: str) -> str:
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=MAX_TOKENS)
    output = model.generate(**tokens, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return str(tokenizer.decode(output[0], skip_special_tokens=True))


def offer_checkpoint() -> None:
    """Under `casfs checkpoint create`, return only in a restored container. Anywhere else, return at once."""
    checkpointing = Path("/run/casfs/checkpointing")
    if not checkpointing.exists():
        return
    continue_text("Whatever is loaded on first use belongs in the checkpoint")
    Path("/tmp/ready").touch()
    while checkpointing.exists():
        time.sleep(0.01)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        texts = parse_qs(urlsplit(self.path).query).get("text")
        if not texts:
            self.send_error(400, "Give a text to continue: /?text=...")
            return
        body = json.dumps({"text": continue_text(texts[0])}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


offer_checkpoint()
# Binding only now leaves no socket in the checkpoint.
HTTPServer((os.environ.get("HOST", "127.0.0.1"), int(os.environ.get("PORT", "8000"))), Handler).serve_forever()
