"""An ordinary FastAPI application that continues a text with distilgpt2. It knows nothing of casfs.

uvicorn server:app
curl 'http://127.0.0.1:8000/?text=Once+upon+a+time'
"""

import contextlib
import os
import threading
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import FastAPI, Query
from fastapi.concurrency import run_in_threadpool
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = os.environ.get("MODEL", "/model")
WARM_UP = os.environ.get("WARM_UP", "The first request should not pay for what is loaded on first use")
NEW_TOKENS = 8
MAX_TOKENS = 512

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
one_at_a_time = threading.Lock()


@contextlib.asynccontextmanager
async def warm_up(_: FastAPI) -> AsyncIterator[None]:
    """uvicorn listens only after this, so an open port means a warm server."""
    if WARM_UP:
        await run_in_threadpool(continue_text, WARM_UP)
    yield


app = FastAPI(lifespan=warm_up)


@app.get("/")
def continue_text(text: Annotated[str, Query(min_length=1)], sample: bool = False) -> dict[str, str]:
    with one_at_a_time:
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=MAX_TOKENS)
        end = tokenizer.eos_token_id
        output = model.generate(**tokens, max_new_tokens=NEW_TOKENS, do_sample=sample, pad_token_id=end)
        return {"text": str(tokenizer.decode(output[0], skip_special_tokens=True))}
