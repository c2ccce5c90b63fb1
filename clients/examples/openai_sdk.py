"""Complete, caption and embed with OpenAI's SDK.

python openai_sdk.py PICTURE [BASE_URL] [MODEL]
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

picture, url, model = [*sys.argv[1:], *["http://localhost:9000/v1", "starter"][len(sys.argv) - 2 :]]
client = OpenAI(base_url=url, api_key=os.environ.get("TRIPTYCH_API_KEY", "none"))

for chunk in client.completions.create(model=model, prompt="Once upon a time", stream=True):
    print(chunk.choices[0].text, end="", flush=True)

data_url = "data:image/*;base64," + base64.b64encode(Path(picture).read_bytes()).decode()
chat = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url}}]}],
    temperature=0,
)
print("\nCaption:", chat.choices[0].message.content)

vectors = client.embeddings.create(model=model, input=["one", "two"]).data
print("Vectors:", (len(vectors), len(vectors[0].embedding)))
