"""Find the photos in a folder that fit some words.

python search_photos.py FOLDER WORDS [HOST:GRPC_PORT] [MODEL]

A matching model, such as blip2-itm-vit-g, compares pictures with words itself. A captioner was not
trained to compare, so it is asked how likely the words are as each photo's caption.
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from triptych import Client
from triptych.bulk.reading import list_images

folder, words, url, model = [*sys.argv[1:], *["localhost:8001", "starter"][len(sys.argv) - 3 :]]
photos = list_images(Path(folder))
caption = words if words.startswith("a photo of ") else f"a photo of {words}"


def likelihood(photo: Path) -> float:
    read = client.generate(model, caption, image=photo, max_tokens=0, prompt_logprobs=True)
    return math.exp(sum(read.prompt_token_logprobs or []))


with Client(url) as client, ThreadPoolExecutor(8) as pool:
    if any(one.name == model and "generate" in one.tasks for one in client.models()):
        scores = list(pool.map(likelihood, photos))
    else:
        scores = client.score(model, None, [words] * len(photos), image=photos).tolist()

for score, photo in sorted(zip(scores, photos, strict=True), reverse=True)[:5]:
    print(f"{score:.4f}  {photo}")
