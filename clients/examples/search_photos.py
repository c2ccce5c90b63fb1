"""Find the photos in a folder that fit some words.

python search_photos.py FOLDER WORDS [HOST:GRPC_PORT] [MODEL]

A matching model, such as blip2-itm-vit-g, compares pictures with words itself. One that generates
captions each photo, and the captions are then ranked.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from triptych import Client
from triptych.bulk.reading import list_images

folder, words, url, model = [*sys.argv[1:], *["localhost:8001", "starter"][len(sys.argv) - 3 :]]
photos = list_images(Path(folder))

with Client(url) as client, ThreadPoolExecutor(8) as pool:
    if any(one.name == model and "generate" in one.tasks for one in client.models()):
        captions = pool.map(lambda photo: client.generate(model, image=photo).text, photos)
        scores = client.score(model, f"a photo of {words}", captions)
    else:
        scores = client.score(model, None, [words] * len(photos), image=photos)

for score, photo in sorted(zip(scores.tolist(), photos, strict=True), reverse=True)[:5]:
    print(f"{score:.4f}  {photo}")
